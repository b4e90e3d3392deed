"""Atomic storage of tensors, in files that load without executing code."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from blackbox_audit.errors import AuditError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError`, such as a full disk, as an `AuditError` that names `path` and the cause."""
    try:
        yield
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror}. All finished stages remain cached.") from error


def save_tensors(value: Any, path: Path) -> None:
    """Write `value` atomically. The caller must be the only writer of `path`."""
    buffer = io.BytesIO()
    torch.save(value, buffer)  # Given a path, torch.save would discard the errno of a failed write.
    temporary_path = path.with_suffix(".partial")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(buffer.getbuffer())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def load_tensors(path: Path, device: torch.device) -> Any | None:
    """Return None if `path` is missing or corrupt. Raise `AuditError` if an I/O or memory error prevents loading."""
    try:
        return _deserialize_tensors(path.read_bytes(), device)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AuditError(f"Cannot read the cache entry {path}: {error.strerror}. The entry is kept.") from error
    except MemoryError as error:
        raise AuditError(f"Out of memory while loading the cache entry {path}. The entry is kept.") from error


def _deserialize_tensors(content: bytes, device: torch.device) -> Any | None:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:  # torch.load does not verify the CRCs.
            if archive.testzip() is not None:
                return None
        return torch.load(io.BytesIO(content), map_location=device, weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Corrupt content raises almost any exception type.
        # The CPU and MPS allocators raise a plain RuntimeError.
        if any(text in str(error) for text in ("out of memory", "allocate memory", "not enough memory")):
            raise MemoryError from error
        return None
