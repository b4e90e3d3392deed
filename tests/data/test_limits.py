"""Oversized data is rejected in a subprocess whose resource limits are too low to read it."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy
from PIL import Image

LOAD_WITH_RLIMITS = """
import resource, sys, time
from pathlib import Path
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.errors import AuditError

memory_limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 32 * 2**20
cpu_seconds = int(time.process_time()) + 3
resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
for root in sys.argv[1:]:
    try:
        load_custom_dataset(root)
    except AuditError as error:
        print(error)
"""


def write_npz(path, shape, content=b""):
    np.savez(path, x_train=np.zeros((2, 16, 16), np.uint8), y_train=[0, 1], y_test=[0, 1])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive, archive.open("x_test.npy", "w") as file:
        npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        file.write(content)
    return path


def write_directories(root, class_count, image_file=None):
    for split in ("train", "test"):
        for label in range(class_count):
            (root / split / str(label)).mkdir(parents=True)
            if image_file:
                (root / split / str(label) / "a.png").symlink_to(image_file)
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")
def test_oversized_data_is_rejected_within_memory_and_cpu_limits(tmp_path):
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    expected_messages = {
        write_directories(tmp_path / "large", 2, tmp_path / "large.png"): "16 to 1,024 pixels",
        write_directories(tmp_path / "classes", 1001): "1,000 classes, got 1,001",
        write_npz(tmp_path / "large.npz", (2, 6000, 6000), bytes(2 * 6000**2)): "16 to 1,024 pixels",
        write_npz(tmp_path / "count.npz", (2_000_001, 16, 16)): "limit of 2,000,000",
        write_npz(tmp_path / "bytes.npz", (10**6, 224, 224)): "limit is 32 GiB",
    }
    process = subprocess.run(
        [sys.executable, "-c", LOAD_WITH_RLIMITS, *expected_messages], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    for (root, cause), message in zip(expected_messages.items(), process.stdout.splitlines(), strict=True):
        assert str(root) in message
        assert cause in message
