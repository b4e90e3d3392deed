"""Validation and conversion of labels and class names."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.data import limits
from blackbox_audit.data.numpy_conversion import convert_to_numpy
from blackbox_audit.errors import AuditError


def convert_labels(values: Any, image_count: int, source_name: str) -> Tensor:
    """`image_count` class indices as int64 on the CPU."""
    labels = convert_to_numpy(values, source_name)
    validate_label_shape(labels.shape, image_count, source_name)
    if labels.ndim == 2 and labels.shape[1] > 1:
        labels = _decode_one_hot(labels, source_name)
    labels = labels.reshape(image_count)

    is_valid = (labels >= 0) & (labels < limits.MAX_CLASS_COUNT) & (labels == labels.astype(np.float64).round())
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise AuditError(
            f"{source_name}: labels must be integers from 0 to {limits.MAX_CLASS_COUNT - 1}, "
            f"but the label at index {index} is {labels[index]}."
        )
    return torch.from_numpy(labels.astype(np.int64))


def validate_label_shape(shape: tuple[int, ...], image_count: int, source_name: str) -> None:
    if len(shape) not in (1, 2) or shape[0] != image_count or 0 in shape[1:]:
        raise AuditError(
            f"{source_name}: expected a label for each of {image_count} images, of shape ({image_count},), "
            f"({image_count}, 1) or one-hot, but the shape is {shape}."
        )
    if len(shape) == 2 and shape[1] > 1:
        limits.validate_class_count(shape[1], source_name)


def resolve_class_names(
    class_names: Any | None, num_classes: int | None, max_label_by_source: dict[str, int]
) -> tuple[str, ...]:
    """One name per class. The class count is `num_classes`, else that of `class_names`, else that of the labels."""
    if class_names is not None and np.ndim(class_names) != 1:
        raise AuditError("class_names: expected a list with one name for each class.")
    if num_classes is not None:
        count_source = "num_classes"
        if not isinstance(num_classes, Integral):
            raise AuditError(f"num_classes: expected an integer, got {num_classes!r}.")
        if class_names is not None and len(class_names) != num_classes:
            raise AuditError(f"class_names has {len(class_names)} names, but num_classes is {num_classes}.")
    elif class_names is not None:
        count_source, num_classes = "class_names", len(class_names)
    else:
        count_source, num_classes = " and ".join(max_label_by_source), max(max_label_by_source.values()) + 1
    limits.validate_class_count(num_classes, count_source)

    for source_name, max_label in max_label_by_source.items():
        if max_label >= num_classes:
            raise AuditError(
                f"{source_name} has the label {max_label}, but {count_source} gives {num_classes} classes, "
                f"indexed 0 to {num_classes - 1}."
            )
    names = range(num_classes) if class_names is None else class_names
    return tuple(name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names)


def _decode_one_hot(labels: np.ndarray, source_name: str) -> np.ndarray:
    nonzero_counts = np.count_nonzero(labels, axis=1)
    is_one_hot = (nonzero_counts == 1) & (labels.max(axis=1) == 1)
    if not is_one_hot.all():
        index = is_one_hot.argmin()
        raise AuditError(
            f"{source_name}: labels of shape {labels.shape} must be one-hot, but row {index} has "
            f"{nonzero_counts[index]} nonzero values with the sum {labels[index].sum():g}. Each image requires "
            "exactly one class: multi-label data and soft labels are not supported."
        )
    return labels.argmax(axis=1)
