import errno
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from blackbox_audit import AuditError
from blackbox_audit.cache.storage import load_tensors, save_tensors

CPU = torch.device("cpu")


@pytest.fixture
def entry_path(tmp_path):
    save_tensors(torch.arange(1000), tmp_path / "entry.pt")
    return tmp_path / "entry.pt"


@pytest.mark.parametrize(
    ("target", "attribute", "error", "message"),
    [
        (Path, "read_bytes", PermissionError(errno.EACCES, "Permission denied"), "Permission denied"),
        (Path, "read_bytes", OSError(errno.EIO, "Input/output error"), "Input/output error"),
        (Path, "read_bytes", MemoryError(), "Out of memory"),
        (torch, "load", MemoryError(), "Out of memory"),
        (torch, "load", torch.OutOfMemoryError("CUDA out of memory."), "Out of memory"),
    ],
)
def test_load_error_is_reported_and_keeps_the_entry(entry_path, monkeypatch, target, attribute, error, message):
    with monkeypatch.context() as patch, pytest.raises(AuditError, match=message):
        patch.setattr(target, attribute, Mock(side_effect=error))
        load_tensors(entry_path, CPU)
    assert torch.equal(load_tensors(entry_path, CPU), torch.arange(1000))


def test_cpu_allocator_failure_is_reported(entry_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *args, **keywords: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(AuditError, match="Out of memory"):
        load_tensors(entry_path, CPU)


def test_full_disk_is_reported_and_leaves_no_file(tmp_path, monkeypatch):
    def write_partial_file(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partial_file)
    with pytest.raises(AuditError, match="No space left on device"):
        save_tensors(torch.zeros(1), tmp_path / "entry.pt")
    assert list(tmp_path.iterdir()) == []
