"""Reading one split of the user's data, from arrays, a torch Dataset or a DataLoader, into tensors."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.data.image_buffer import ImageBuffer
from blackbox_audit.data.images import convert_images
from blackbox_audit.data.items import Example, convert_item_image
from blackbox_audit.data.labels import convert_labels
from blackbox_audit.data.loaders import find_class_names, iterate_examples, list_item_indices
from blackbox_audit.data.numpy_conversion import convert_to_numpy
from blackbox_audit.data.order import sample_indices
from blackbox_audit.data.resize import ImageSize
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng

# An iterable dataset may be infinite, so it is sampled from a prefix of this multiple of the sample size.
ITERABLE_PREFIX_FACTOR = 10


@dataclass(frozen=True, eq=False)
class Split:
    images: Tensor
    labels: Tensor | None = None  # From the labels argument.
    item_labels: list[Any] | None = None  # From the dataset's items, not validated.
    class_names: list[str] | None = None  # From the dataset's attributes.


def read_split(
    source: Any,
    labels: Any | None,
    images_name: str,
    labels_name: str,
    image_size: ImageSize | None = None,
    max_image_count: int | None = None,
) -> Split:
    """A Dataset or DataLoader with over `max_image_count` items is sampled. An array is in memory, and is not."""
    if is_array(source):
        images = convert_images(source, images_name, image_size)
        return Split(images, None if labels is None else convert_labels(labels, len(images), labels_name))

    with _fork_and_seed_global_rngs():
        item_indices = list_item_indices(source, images_name)
        source_count, sampled_indices, reservoir_size = None, None, None
        if item_indices is None:
            reservoir_size = max_image_count
        elif max_image_count is not None and len(item_indices) > max_image_count:
            source_count = len(item_indices)
            sampled_indices = sample_indices(source_count, max_image_count).tolist()
            item_indices = [item_indices[index] for index in sampled_indices]

        buffer = ImageBuffer(images_name, len(item_indices or ()))
        labels_by_buffer_index, source_indices = {}, {}
        examples = iterate_examples(source, item_indices, images_name)
        for buffer_index, source_index, (image, label) in _sample_reservoir(examples, reservoir_size):
            buffer.write_image(buffer_index, convert_item_image(image, images_name, image_size))
            source_indices[buffer_index] = source_index
            # A copy, because a view would keep the whole batch in memory.
            labels_by_buffer_index[buffer_index] = label.tolist() if isinstance(label, Tensor | np.ndarray) else label
    images = buffer.to_tensor()

    if labels is None:
        item_labels = list(labels_by_buffer_index.values())
        has_labels = all(label is not None for label in item_labels)
        return Split(images, None, item_labels if has_labels else None, find_class_names(source))
    if len(images) == reservoir_size:  # The length of the dataset is unknown.
        sampled_indices = list(source_indices.values())
        source_count = max(len(np.atleast_1d(convert_to_numpy(labels, labels_name))), max(sampled_indices) + 1)
    if source_count is not None:
        labels = convert_labels(labels, source_count, labels_name)[sampled_indices]
    return Split(images, convert_labels(labels, len(images), labels_name), None, find_class_names(source))


def convert_optional_labels(split: Split, class_count: int | None) -> Tensor | None:
    """The item labels, or None if they are not indices of `class_count` classes, as in an unlabeled split's -1."""
    with suppress(AuditError):
        labels = convert_labels(split.item_labels, len(split.images), "labels")
        if class_count is None or labels.max() < class_count:
            return labels
    return None


def is_array(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return source.dtype != object or source.ndim != 1  # NumPy stores images of mixed sizes as objects.
    return isinstance(source, str) or hasattr(source, "__array__")


def _sample_reservoir(examples: Iterator[Example], reservoir_size: int | None) -> Iterator[tuple[int, int, Example]]:
    """(buffer index, source index, example) by reservoir sampling. Without `reservoir_size`, every example."""
    generator = np.random.RandomState(0)
    for source_index, example in enumerate(
        islice(examples, reservoir_size and ITERABLE_PREFIX_FACTOR * reservoir_size)
    ):
        if reservoir_size is None or source_index < reservoir_size:
            yield source_index, source_index, example
        elif (buffer_index := generator.randint(source_index + 1)) < reservoir_size:
            yield buffer_index, source_index, example


@contextmanager
def _fork_and_seed_global_rngs() -> Iterator[None]:
    """Random transforms draw from the global generators of torch, NumPy and Python."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(0)
        np.random.seed(0)
        with fork_and_seed_rng(0, torch.device("cpu")):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
