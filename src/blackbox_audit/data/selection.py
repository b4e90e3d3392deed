"""Selection of a run's images: the configured dataset, its split, and the image limits of the scale."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from blackbox_audit.config.dataset import DatasetConfig
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.images import convert_images
from blackbox_audit.data.order import compute_representative_order
from blackbox_audit.data.resize import validate_target_size
from blackbox_audit.data.sample import load_sample
from blackbox_audit.errors import AuditError

_PERMUTED_COLUMN_COUNT = 128
PAPER_TRAIN_IMAGE_COUNTS = {"fmnist": 60_000, "cifar10": 50_000}


@dataclass(frozen=True, eq=False)
class Selection:
    dataset: Dataset
    test_indices: Tensor  # Into the user's test set, or into the training set for the validation split.

    def truncate_test_set(self, image_count: int) -> "Selection":
        images, labels = self.dataset.test_images[:image_count], self.dataset.test_labels[:image_count]
        return Selection(replace(self.dataset, test_images=images, test_labels=labels), self.test_indices[:image_count])


def load_dataset(config: DatasetConfig) -> Dataset:
    image_size = config.image_size
    validate_target_size(image_size)
    if config.name == "fmnist_sample":
        dataset = load_sample()
    else:
        assert config.root is not None
        if config.name == "custom":
            return load_custom_dataset(config.root, image_size)
        dataset = _load_cached_standard_dataset(config.name, config.root.expanduser().absolute())
    if image_size is None:
        return dataset
    return replace(
        dataset,
        train_images=convert_images(dataset.train_images, config.name, image_size),
        test_images=convert_images(dataset.test_images, config.name, image_size),
    )


def select_images(dataset: Dataset, config: AuditConfig, uses_full_test_set: bool = False) -> Selection:
    """Later stages take the first n images, so custom data, which is often sorted by class, is permuted.

    The result may share memory with `dataset`, which must not be used again if it `owns_test_images`.
    """
    train_count, test_count = len(dataset.train_images), len(dataset.test_images)
    required_count = PAPER_TRAIN_IMAGE_COUNTS[str(config.dataset.family)]
    if config.scale.name == "paper" and train_count < required_count:
        raise AuditError(
            f"scale=paper requires {required_count:,} training images, and {config.dataset.name} has {train_count:,}. "
            "Use scale=laptop, or a full dataset such as dataset=fmnist."
        )
    train_indices, test_indices = torch.arange(train_count), torch.arange(test_count)
    if config.dataset.name == "custom":
        train_indices = compute_representative_order(None, train_count)
        test_indices = compute_representative_order(dataset.test_labels, test_count)

    test_images, test_labels = dataset.test_images, dataset.test_labels
    if config.dataset.split == "validation":
        validation_count = min(test_count, train_count // 5)
        if dataset.train_labels is None or validation_count == 0:
            raise AuditError("dataset.split=validation requires at least five training images, with their labels.")
        test_images, test_labels = dataset.train_images, dataset.train_labels
        train_indices, test_indices = train_indices[:-validation_count], train_indices[-validation_count:]

    train_indices = train_indices[: config.scale.train_images]
    test_indices = test_indices if uses_full_test_set else test_indices[: config.scale.test_images]
    if dataset.owns_test_images and test_images is dataset.test_images and len(test_indices) == test_count:
        test_images = _permute_rows_in_place(test_images, test_indices)
    else:
        test_images = _select_rows(test_images, test_indices)
    selected_data = Dataset(
        _select_rows(dataset.train_images, train_indices),
        None if dataset.train_labels is None else dataset.train_labels[train_indices],
        test_images,
        test_labels[test_indices],
        dataset.class_names,
    )
    return Selection(selected_data, test_indices)


def _select_rows(images: Tensor, indices: Tensor) -> Tensor:
    """A view for consecutive `indices`, and otherwise a copy of those rows alone."""
    if (indices.diff() == 1).all():
        return images.narrow(0, int(indices[0]), len(indices))
    return images[indices]


def _permute_rows_in_place(images: Tensor, permutation: Tensor) -> Tensor:
    """Equal to `images[permutation]`, computed for a few columns at a time."""
    for columns in images.view(len(images), -1).split(_PERMUTED_COLUMN_COUNT, dim=1):
        columns.copy_(columns[permutation])
    return images


@lru_cache(maxsize=2)  # The jobs of a sweep share a process.
def _load_cached_standard_dataset(name: Literal["fmnist", "cifar10"], root: Path) -> Dataset:
    from blackbox_audit.data.standard import load_standard_dataset

    return load_standard_dataset(name, root)
