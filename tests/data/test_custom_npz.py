import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.errors import AuditError

pytestmark = pytest.mark.filterwarnings("error")

IMAGES = np.random.default_rng(0).integers(0, 256, (9, 3, 16, 20), dtype=np.uint8)
ARRAYS = {"x_train": IMAGES[:6], "y_train": np.arange(6) // 2, "x_test": IMAGES[6:], "y_test": np.array([2, 0, 1])}
EXPECTED_DIGEST = build_dataset_from_arrays(*ARRAYS.values()).digest


@pytest.fixture
def npz_path(tmp_path):
    return tmp_path / "my data.npz"


def test_npz_file_or_parent_directory_matches_the_arrays(npz_path):
    np.savez(npz_path, **ARRAYS)
    (npz_path.parent / "._my data.npz").write_bytes(b"macOS")
    assert np.array_equal(load_custom_dataset(npz_path).test_images, ARRAYS["x_test"])
    assert load_custom_dataset(npz_path).digest == load_custom_dataset(npz_path.parent).digest == EXPECTED_DIGEST


def test_keras_and_scikit_learn_formats_give_the_same_digest(npz_path):
    np.savez_compressed(
        npz_path,
        X_train=ARRAYS["x_train"].transpose(0, 2, 3, 1),
        y_train=ARRAYS["y_train"][:, None].astype(np.uint8),
        X_test=np.asfortranarray(ARRAYS["x_test"]),
        y_test=np.eye(3)[ARRAYS["y_test"]],
        notes=np.array({"never": "read"}),
    )
    assert load_custom_dataset(npz_path).digest == EXPECTED_DIGEST


@pytest.mark.parametrize("encode_name", [str, str.encode])
def test_class_names_are_decoded(npz_path, encode_name):
    names = ("café", "=1+1", "b c")
    np.savez(npz_path, **ARRAYS, class_names=[encode_name(name) for name in names])
    assert load_custom_dataset(npz_path).class_names == names


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y_test": None}, "no y_test. It has: x_train, y_train, x_test"),
        ({"y_test": [0, 0, 2]}, "y_test has no image of class 1"),
        ({"y_train": [0, 0, 0, 1, 1, 1]}, "y_train has no image of class 2"),
        ({"y_train": ARRAYS["y_train"] + 1, "y_test": [1, 2, 3]}, "class 0.*indexed from 0"),
        ({"y_train": [0, 1, 2]}, "y_train: expected a label for each of 6"),
        ({"x_test": IMAGES[6:, :, :, :16]}, "x_train and x_test must have the same"),
        ({"x_test": IMAGES[6:] * 1.0}, "x_test: .*to 255.0"),
        ({"class_names": ["a", "b"]}, "class_names gives 2 classes"),
    ],
)
def test_error_names_the_file_and_the_array(npz_path, overrides, message):
    np.savez(npz_path, **{key: value for key, value in (ARRAYS | overrides).items() if value is not None})
    with pytest.raises(AuditError, match=f"my data.npz.*{message}"):
        load_custom_dataset(npz_path)


class UnpicklingProbe:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


@pytest.mark.parametrize("key", [*ARRAYS, "class_names"])
def test_object_arrays_are_rejected_without_unpickling(npz_path, key):
    marker_path = npz_path.parent / "marker"
    np.savez(npz_path, **ARRAYS | {key: np.array([UnpicklingProbe(marker_path)])})
    with pytest.raises(AuditError, match=f"{key} contains pickled"):
        load_custom_dataset(npz_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("x_test", (3, 3, 50_000, 50_000), "16 to 1,024"),
        ("x_test", (10**9, 16, 16), "2,000,000"),
        ("x_test", (10**6, 224, 224, 3), "32 GiB"),
        ("y_test", (10**12,), "a label for each of 3"),
        ("y_test", (3, 10**12), "1,000 classes"),
        ("class_names", (10**9,), "1,000 classes"),
    ],
)
def test_limits_are_validated_from_headers_alone(npz_path, key, shape, message):
    np.savez(npz_path, **{name: array for name, array in ARRAYS.items() if name != key})
    with zipfile.ZipFile(npz_path, "a") as archive, archive.open(f"{key}.npy", "w") as file:
        npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with pytest.raises(AuditError, match=f"{key}: .*{message}"):
        load_custom_dataset(npz_path)


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: b"", lambda content: content[:3000], lambda content: content[:3000] + bytes(50) + content[3050:]],
)
def test_corrupt_file_error_names_the_path(npz_path, save_arrays, corrupt_bytes):
    save_arrays(npz_path, **ARRAYS)
    npz_path.write_bytes(corrupt_bytes(npz_path.read_bytes()))
    with pytest.raises(AuditError, match=r"Cannot read .*my data\.npz"):
        load_custom_dataset(npz_path)


def test_missing_or_ambiguous_root_is_rejected(tmp_path):
    with pytest.raises(AuditError, match="missing does not exist"):
        load_custom_dataset(tmp_path / "missing")
    for name in ("a", "b"):
        np.savez(tmp_path / name, **ARRAYS)
    with pytest.raises(AuditError, match=r"contains a\.npz, b\.npz"):
        load_custom_dataset(tmp_path)


def save_medmnist(npz_path, train_labels):
    np.savez_compressed(
        npz_path,
        train_images=ARRAYS["x_train"].transpose(0, 2, 3, 1),
        val_images=IMAGES[:3].transpose(0, 2, 3, 1),
        test_images=ARRAYS["x_test"].transpose(0, 2, 3, 1),
        train_labels=train_labels.astype(np.uint8),
        val_labels=np.arange(3, dtype=np.uint8)[:, None],
        test_labels=ARRAYS["y_test"].astype(np.uint8)[:, None],
    )


def test_medmnist_keys_give_the_same_digest(npz_path):
    save_medmnist(npz_path, ARRAYS["y_train"][:, None])
    assert load_custom_dataset(npz_path).digest == EXPECTED_DIGEST
    assert load_custom_dataset(npz_path, (32, 32)).image_shape == (3, 32, 32)


def test_multi_label_medmnist_is_rejected(npz_path):
    save_medmnist(npz_path, np.tri(6, 14, -1))
    with pytest.raises(AuditError, match=r"train_labels: .*multi-label"):
        load_custom_dataset(npz_path)


def test_val_keys_replace_missing_test_keys(npz_path):
    np.savez(npz_path, **{key.replace("test", "val"): array for key, array in ARRAYS.items()})
    assert load_custom_dataset(npz_path).digest == EXPECTED_DIGEST
