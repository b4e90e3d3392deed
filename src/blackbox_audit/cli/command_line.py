"""Parsing and formatting of command lines."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path


def get_program_name() -> str:
    return "python -m src.main" if Path(sys.argv[0]).name == "main.py" else "blackbox-audit"


def format_command(arguments: Iterable[str], program_name: str | None = None) -> str:
    return f"{program_name or get_program_name()} {shlex.join(arguments)}".strip()


def parse_overrides(overrides: Iterable[str]) -> dict[str, str]:
    """Map the key of each override, without its `+` prefix, to the unparsed value."""
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
