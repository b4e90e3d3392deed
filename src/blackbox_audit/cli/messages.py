"""Formatting of error messages."""

import re
import sys
from typing import NoReturn

from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from blackbox_audit.errors import AuditError

USER_ERRORS = (AuditError, OSError, HydraException, OmegaConfBaseException)
"""The exceptions that are reported by message, without a traceback."""

_APPENDED_GROUPS = ("experiment", "launcher", "sweeper")


def exit_with_error(error: BaseException) -> NoReturn:
    sys.exit(f"Error: {format_error(error)}")


def format_error(error: BaseException) -> str:
    message = str(error).split("Config search path:")[0].strip()
    if isinstance(error, OverrideParseException) and not error.override.isascii():
        key, _, value = error.override.partition("=")
        return f"""{key}: a value with non-ASCII characters must be quoted for Hydra: "{key}='{value}'\""""
    if "Could not find 'hydra/sweeper/optuna'" in message:
        return "The Optuna sweeper is not installed. Run: pip install hydra-optuna-sweeper"
    # Hydra's message suggests a `+` prefix for every unknown key, which would append a misspelled one.
    if unknown_key_match := re.match(r"Could not override '(.+?)'\.\s+(To append|No match)", message):
        key = unknown_key_match[1]
        if key in _APPENDED_GROUPS or key.startswith("defense.arguments."):
            return f"{key} requires a plus sign: +{key}=..."
        return f"{key}: There is no such key. Add --cfg job to list all keys."
    return f"{message}: {error.__cause__}" if message.startswith("Error merging override") else message
