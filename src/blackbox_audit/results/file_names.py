"""Conversion of a user's text to a part of a file name."""

import re


def sanitize_file_name(text: str, max_bytes: int | None = None) -> str:
    """Replace separators and punctuation in `text`, and truncate it to `max_bytes` at a character boundary."""
    return re.sub(r"[^\w.-]", "_", text).encode()[:max_bytes].decode(errors="ignore")
