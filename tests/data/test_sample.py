import hashlib

import torch

from blackbox_audit.data.sample import SAMPLE_FILE, load_sample


def test_sample_matches_the_prefix_of_the_original_files():
    sample = load_sample()
    assert sample.train_images.shape == (12_000, 1, 28, 28)
    assert sample.test_images.shape == (2_000, 1, 28, 28)
    assert sample.train_labels.dtype == sample.test_labels.dtype == torch.int64
    assert sample.class_names[::9] == ("T-shirt/top", "Ankle boot")

    # Checksums of the bytes that follow each original file's header.
    tensors = (sample.train_images, sample.train_labels.byte(), sample.test_images, sample.test_labels.byte())
    assert [hashlib.md5(tensor.numpy()).hexdigest() for tensor in tensors] == [
        "174d80aa02a1150ea4774988dabf3007",
        "59533ceadb95213cc7f8bab687acac8c",
        "c2966db507694f43ec3513c9e1f623a8",
        "ba7969dd4abe87fcb10a15a1dc2637ad",
    ]


def test_sample_is_under_8_mb_and_includes_its_license():
    assert SAMPLE_FILE.stat().st_size < 8_000_000
    assert "Zalando SE" in (SAMPLE_FILE.parent / "LICENSE").read_text()
