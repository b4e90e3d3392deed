"""Assembly of a `Dataset` from the images and labels that a user passes in Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.labels import convert_labels, resolve_class_names
from blackbox_audit.data.resize import ImageSize, validate_target_size
from blackbox_audit.data.splits import convert_optional_labels, is_array, read_split
from blackbox_audit.errors import AuditError


def build_dataset_from_arrays(
    attacker_images: Any,
    attacker_labels: Any | None,
    test_images: Any,
    test_labels: Any | None = None,
    num_classes: int | None = None,
    class_names: Sequence[str] | np.ndarray | None = None,
    image_size: ImageSize | None = None,
    *,
    max_attacker_images: int | None = None,
    argument_names: Sequence[str] = ("attacker_images", "attacker_labels", "test_images", "test_labels"),
) -> Dataset:
    """Validate and convert the user's data. The test images keep their order.

    Args:
        attacker_images: A tensor, a NumPy array, a torch Dataset or a DataLoader, like `test_images`.
        attacker_labels: One per image, in dataset order, like `test_labels`. None uses the labels of the items.
        image_size: The (height, width) to resize and center-crop every image to.
        max_attacker_images: Read a seeded sample of this size from a larger Dataset or DataLoader.
        argument_names: The names of the first four arguments in error messages.
    """
    attacker_images_name, attacker_labels_name, test_images_name, test_labels_name = argument_names
    validate_target_size(image_size)

    test_split = read_split(test_images, test_labels, test_images_name, test_labels_name, image_size)
    test_labels = test_split.labels
    if test_labels is None:
        if test_split.item_labels is None:
            raise AuditError(f"{test_labels_name} is required, because the items of {test_images_name} have no labels.")
        test_labels = convert_labels(test_split.item_labels, len(test_split.images), f"{test_images_name} labels")
    attacker_split = read_split(
        attacker_images, attacker_labels, attacker_images_name, attacker_labels_name, image_size, max_attacker_images
    )
    if attacker_split.images.shape[1:] != test_split.images.shape[1:]:
        raise AuditError(
            f"{attacker_images_name} and {test_images_name} must have the same (channels, height, width), got "
            f"{tuple(attacker_split.images.shape[1:])} and {tuple(test_split.images.shape[1:])}. "
            "dataset.image_size resizes both to one height and width."
        )

    attacker_labels = attacker_split.labels
    max_label_by_source = {} if attacker_labels is None else {attacker_labels_name: int(attacker_labels.max())}
    max_label_by_source[test_labels_name] = int(test_labels.max())
    dataset_names = test_split.class_names
    if (
        class_names is None
        and dataset_names is not None
        and num_classes in (None, len(dataset_names))
        and max(max_label_by_source.values()) < len(dataset_names)
    ):
        class_names = dataset_names

    # The attacker's images may come from another dataset, whose labels index other classes.
    has_same_classes = (
        None in (attacker_split.class_names, dataset_names) or attacker_split.class_names == dataset_names
    )
    if attacker_split.item_labels is not None and has_same_classes:
        is_class_count_known = num_classes is not None or class_names is not None
        class_count = (
            len(resolve_class_names(class_names, num_classes, max_label_by_source)) if is_class_count_known else None
        )
        if (attacker_labels := convert_optional_labels(attacker_split, class_count)) is not None:
            max_label_by_source[attacker_labels_name] = int(attacker_labels.max())
    return Dataset(
        attacker_split.images,
        attacker_labels,
        test_split.images,
        test_labels,
        resolve_class_names(class_names, num_classes, max_label_by_source),
        owns_test_images=not is_array(test_images),
    )
