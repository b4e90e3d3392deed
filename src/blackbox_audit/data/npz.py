"""A dataset or adversarial examples in one .npz file. Headers are validated first, and nothing is unpickled."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from blackbox_audit.data import limits
from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.images import validate_image_shape
from blackbox_audit.data.labels import validate_label_shape
from blackbox_audit.data.resize import ImageSize
from blackbox_audit.errors import AuditError

# The keys of (train images, train labels, test images, test labels), in order of precedence: Keras, then MedMNIST.
KEY_CONVENTIONS = [
    tuple(pattern.format(split) for split in ("train", test_split) for pattern in patterns)
    for patterns in (("x_{}", "y_{}"), ("{}_images", "{}_labels"))
    for test_split in ("test", "val", "valid")
]
# zipfile raises RuntimeError for an encrypted file or an unknown compression method.
READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, BadZipFile, zlib.error)

Header = tuple[tuple[int, ...], np.dtype]


def load_npz(path: Path, image_size: ImageSize | None = None) -> Dataset:
    with _open_archive(path) as archive:
        available_keys = _index_members(archive).keys()
        keys = max(KEY_CONVENTIONS, key=lambda convention: len(available_keys & set(convention)))
        member_by_key = _find_members(archive, keys, ("class_names",))
        headers = _read_headers(archive, member_by_key)
        for images_key, labels_key in (keys[:2], keys[2:]):
            validate_image_shape(headers[images_key][0], images_key, image_size)
            validate_label_shape(headers[labels_key][0], headers[images_key][0][0], labels_key)
        if "class_names" in headers:
            limits.validate_class_count(math.prod(headers["class_names"][0]), "class_names")
        arrays = _read_arrays(archive, member_by_key, headers)
        train_images, train_labels, test_images, test_labels = (arrays[key] for key in keys)
        dataset = build_dataset_from_arrays(
            train_images,
            train_labels,
            test_images,
            test_labels,
            class_names=arrays.get("class_names"),
            image_size=image_size,
            argument_names=keys,
        )
        _validate_class_coverage(dataset, keys[1], keys[3])
    return dataset


def load_examples(path: Path) -> dict[str, np.ndarray]:
    with _open_archive(path) as archive:
        member_by_key = _find_members(archive, ("adversarial",), ("indices", "targets"))
        return _read_arrays(archive, member_by_key, _read_headers(archive, member_by_key))


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    """Errors raised in the body are reported with `path`."""
    try:
        with ZipFile(path.expanduser()) as archive:
            yield archive
    except AuditError as error:
        raise AuditError(f"In {path}, {error}") from error
    except READ_ERRORS as error:
        raise AuditError(f"Cannot read {path} as an .npz file ({error}).") from error


def _index_members(archive: ZipFile) -> dict[str, str]:
    """Member names by key. Keys also match in lowercase, because X_train is as common as x_train."""
    member_by_key = {member.removesuffix(".npy"): member for member in archive.namelist()}
    return {key.lower(): member for key, member in member_by_key.items()} | member_by_key


def _find_members(archive: ZipFile, required_keys: Sequence[str], optional_keys: Sequence[str]) -> dict[str, str]:
    member_by_key = _index_members(archive)
    if missing_keys := [key for key in required_keys if key not in member_by_key]:
        stored_keys = ", ".join(member.removesuffix(".npy") for member in archive.namelist()[:10])
        raise AuditError(
            f"there is no {' or '.join(missing_keys)}. It has: {stored_keys or 'nothing'}. "
            f"Save it with numpy.savez(path, {', '.join(f'{key}=...' for key in required_keys)})."
        )
    return {key: member_by_key[key] for key in (*required_keys, *optional_keys) if key in member_by_key}


def _read_headers(archive: ZipFile, member_by_key: dict[str, str]) -> dict[str, Header]:
    headers = {}
    for key, member in member_by_key.items():
        with archive.open(member) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise AuditError(
                f"{key} contains pickled Python objects, which are not loaded because unpickling can execute code. "
                f"Save it as an array of {'str' if key == 'class_names' else 'numbers'}."
            )
        headers[key] = shape, dtype
    return headers


def _read_arrays(archive: ZipFile, member_by_key: dict[str, str], headers: dict[str, Header]) -> dict[str, np.ndarray]:
    for key, (shape, dtype) in headers.items():
        limits.validate_byte_count(math.prod(shape) * dtype.itemsize, key)
    arrays = {}
    for key, member in member_by_key.items():
        with archive.open(member) as file:
            arrays[key] = npy.read_array(file, allow_pickle=False)
    return arrays


def _validate_class_coverage(dataset: Dataset, train_labels_key: str, test_labels_key: str) -> None:
    for key, labels in ((train_labels_key, dataset.train_labels), (test_labels_key, dataset.test_labels)):
        assert labels is not None
        if missing_classes := sorted(set(range(dataset.num_classes)) - set(labels.tolist())):
            raise AuditError(
                f"{key} has no image of class {missing_classes[0]} ({len(missing_classes)} of {dataset.num_classes} "
                "classes missing). Classes are indexed from 0, and each requires an image in both splits."
            )
