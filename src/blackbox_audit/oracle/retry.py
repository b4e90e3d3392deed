"""Retries of a defense call that failed with a transient network or server error."""

import errno
import socket
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from urllib.error import URLError

import tenacity

from blackbox_audit.errors import AuditError

INITIAL_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 60
MAX_RETRY_AFTER_SECONDS = 3600

# 501 (Not Implemented) and 505 (HTTP Version Not Supported) are permanent.
_TRANSIENT_STATUS_CODES = {408, 425, 429, *range(500, 600)} - {501, 505}
_TRANSIENT_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# Matched by name, because the HTTP clients are the user's dependencies and not this package's.
_TRANSIENT_CLASS_NAMES = {
    *("ConnectionError", "TimeoutError", "IncompleteRead", "SSLEOFError"),  # the standard library, requests, urllib3
    *("Timeout", "ChunkedEncodingError", "RetryError"),  # requests
    *("ProtocolError", "MaxRetryError"),  # urllib3
    *("TimeoutException", "NetworkError"),  # httpx
    "ClientConnectionError",  # aiohttp
}
# Subclasses or causes of the above that indicate a wrong configuration.
_PERMANENT_CLASS_NAMES = {"SSLCertVerificationError", "LocalProtocolError"}


def call_with_retries[Value](
    function: Callable[[], Value], max_retries: int, log_message: Callable[[str], None]
) -> Value:
    """Call `function`, and retry it at most `max_retries` times while it raises a transient error."""

    def log_retry(state: tenacity.RetryCallState) -> None:
        log_message(
            f"{_get_error(state)}\nRetry {state.attempt_number} of {max_retries} in {state.upcoming_sleep:g} s."
        )

    def raise_final_error(state: tenacity.RetryCallState) -> Value:
        error = _get_error(state)
        raise AuditError(
            f"{error}\nThe error persisted after max_retries={max_retries}. With a cache directory (cache_dir), "
            "a rerun resumes from the logged queries."
        ) from error

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient_error),
        stop=tenacity.stop_after_attempt(max_retries + 1),
        wait=_compute_retry_delay,
        before_sleep=log_retry,
        retry_error_callback=raise_final_error,
    )(function)


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error`, or an error that explicitly caused it, may not recur for the same request."""
    causes = list(_iterate_causes(error))
    if not isinstance(error, Exception) or any(_get_class_names(cause) & _PERMANENT_CLASS_NAMES for cause in causes):
        return False
    for cause in causes:
        if (status_code := _get_status_code(cause)) is not None:
            return status_code in _TRANSIENT_STATUS_CODES
        if isinstance(cause, socket.gaierror):
            return cause.errno == socket.EAI_AGAIN
        if _get_class_names(cause) & _TRANSIENT_CLASS_NAMES or (
            isinstance(cause, OSError) and cause.errno in _TRANSIENT_ERRNOS
        ):
            return True
    return False


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    # No jitter: tenacity would draw it from the caller's global `random` state.
    backoff = tenacity.wait_exponential(multiplier=INITIAL_DELAY_SECONDS, max=MAX_DELAY_SECONDS)(state)
    retry_after = max(map(_parse_retry_after, _iterate_causes(_get_error(state))))
    return max(backoff, min(retry_after, MAX_RETRY_AFTER_SECONDS))


def _parse_retry_after(error: BaseException) -> float:
    """Return the Retry-After header in seconds, or 0 if it is missing or malformed."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    value = str(headers.get("Retry-After", "")).strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0


def _get_status_code(error: BaseException) -> int | None:
    """Read `response.status_code` (requests, httpx), `status_code` (API clients) or `status` (urllib, aiohttp)."""
    response = getattr(error, "response", None)
    candidates = (getattr(source, name, None) for source in (response, error) for name in ("status_code", "status"))
    return next((candidate for candidate in candidates if isinstance(candidate, int)), None)


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and its explicit causes. `__context__` is skipped: a bug in an `except` block is permanent."""
    visited_ids = set()
    cause: object = error
    while isinstance(cause, BaseException) and id(cause) not in visited_ids:
        visited_ids.add(id(cause))
        yield cause
        cause = cause.reason if isinstance(cause, URLError) else cause.__cause__


def _get_class_names(error: BaseException) -> set[str]:
    return {error_class.__name__ for error_class in type(error).__mro__}


def _get_error(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error
