"""Serialization, sorting and joining of text values."""

import json
import re
from collections.abc import Iterable
from typing import Any


def serialize_value(value: Any) -> str:
    """Return the same text for an in-memory value and its JSON round trip, and distinct texts for distinct numbers."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def get_natural_sort_key(text: str) -> tuple[float, list[Any]]:
    """Return a key that sorts 0.05 before 0.1, and bart4 before bart10."""
    number = float(text) if is_number(text) else float("inf")
    return number, [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", text))]


def is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text) is not None


def join_distinct(texts: Iterable[str]) -> str:
    return ", ".join(sorted(set(texts), key=get_natural_sort_key))


def replace_unprintable_characters(text: str) -> str:
    """Replace line breaks and control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
