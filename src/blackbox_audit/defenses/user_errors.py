"""Reporting of the errors that a user's code raises."""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blackbox_audit.errors import AuditError


@contextmanager
def translate_user_errors(description: str) -> Iterator[None]:
    """Raise an exception or a `sys.exit` of the user's code as an `AuditError` that starts with `description`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if _is_raised_by_signal_handler(error):
            raise
        raise AuditError(f"{description}: {_format_error(error)}") from error


def _is_raised_by_signal_handler(error: BaseException) -> bool:
    """A handler raises inside whichever frame is running. submitit's calls `sys.exit` after it has requeued the job."""
    # A SIGALRM handler is the usual implementation of a timeout, and so belongs to the defense.
    signal_numbers = signal.valid_signals() - {getattr(signal, "SIGALRM", None)}
    handler_codes = [
        getattr(signal.getsignal(signal_number), "__code__", None) for signal_number in signal_numbers if signal_number
    ]
    return any(frame.f_code in handler_codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _format_error(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_internal = Path(frame.filename).is_relative_to(Path(__file__).parent) or frame.filename.startswith("<")
    return f"{type(error).__name__}: {error}" + ("" if is_internal else f" ({frame.filename}, line {frame.lineno})")
