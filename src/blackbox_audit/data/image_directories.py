"""A dataset stored as <split>/<class>/<image>, with the class indices of torchvision's ImageFolder."""

import os
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

from blackbox_audit.data import limits
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.image_files import IMAGE_SUFFIXES, read_images
from blackbox_audit.data.resize import ImageSize
from blackbox_audit.errors import AuditError

SYSTEM_DIRECTORY_NAMES = {"__MACOSX", "__pycache__", "@eaDir"}


def load_image_directories(train_directory: Path, test_directory: Path, image_size: ImageSize | None) -> Dataset:
    train_classes, test_classes = _find_class_directories(train_directory), _find_class_directories(test_directory)
    for split_directory, split_classes, other_classes in (
        (test_directory, test_classes, train_classes),
        (train_directory, train_classes, test_classes),
    ):
        if unmatched_directories := [path for name, path in other_classes.items() if name not in split_classes]:
            raise AuditError(
                f"{split_directory / unmatched_directories[0].name} is missing, but {unmatched_directories[0]} "
                "exists. Each class requires a directory of images in both splits."
            )
    limits.validate_class_count(len(train_classes), str(train_directory))

    train_files, train_labels = list_image_files(train_directory)
    test_files, test_labels = list_image_files(test_directory)
    train_images, test_images = read_images({train_directory: train_files, test_directory: test_files}, image_size)
    return Dataset(
        train_images, torch.tensor(train_labels), test_images, torch.tensor(test_labels), tuple(train_classes)
    )


def list_image_files(split_directory: Path) -> tuple[list[Path], list[int]]:
    """The image files of one split and their labels. The `indices` of stored examples index these lists."""
    files: list[Path] = []
    labels: list[int] = []
    for label, class_directory in enumerate(_find_class_directories(split_directory).values()):
        class_files = list(islice(_iterate_image_files(class_directory), limits.MAX_IMAGE_COUNT + 1))
        if not class_files:
            raise AuditError(f"{class_directory} has no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
        limits.validate_image_count(len(files) + len(class_files), str(split_directory))
        files += sorted(class_files, key=_get_sort_key)
        labels += [label] * len(class_files)
    return files, labels


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not is_hidden(path.name))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_DIRECTORY_NAMES


def _find_class_directories(split_directory: Path) -> dict[str, Path]:
    directory_by_class: dict[str, Path] = {}
    for path in split_directory.iterdir():
        if path.is_dir() and not is_hidden(path.name):
            if directory_by_class.setdefault(_normalize_unicode(path.name), path) != path:
                raise AuditError(
                    f"{split_directory} has two directories named {path.name}, in different Unicode normalization "
                    "forms. Merge them."
                )
        elif _is_image_file(path.name):
            raise AuditError(f"{path} is not in a class directory. Expected {split_directory / '<class>' / path.name}.")
    return dict(sorted(directory_by_class.items()))


def _iterate_image_files(directory: Path) -> Iterator[Path]:
    visited_paths = set()
    for parent, subdirectory_names, file_names in os.walk(directory, onerror=_raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:  # os.walk does not detect symlink cycles.
            subdirectory_names.clear()
            continue
        visited_paths.add(real_path)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not is_hidden(name))
        yield from (Path(parent, name) for name in file_names if _is_image_file(name))


def _raise_error(error: OSError) -> None:
    raise error


def _is_image_file(name: str) -> bool:
    return not is_hidden(name) and Path(name).suffix.lower() in IMAGE_SUFFIXES


def _get_sort_key(path: Path) -> tuple[str, str, str]:
    return _normalize_unicode(path.parent.as_posix()), _normalize_unicode(path.stem) + path.suffix.lower(), path.name


def _normalize_unicode(name: str) -> str:
    """macOS may store names in NFD, which would change both sorting and matching."""
    return unicodedata.normalize("NFC", name)
