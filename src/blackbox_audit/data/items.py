"""Parsing of the items of a torch Dataset: images, (image, label) tuples and dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from blackbox_audit.data.images import convert_images
from blackbox_audit.data.numpy_conversion import convert_to_numpy
from blackbox_audit.data.pil_images import convert_pil_image
from blackbox_audit.data.resize import ImageSize
from blackbox_audit.errors import AuditError

# In order of precedence. `pixel_values` is the output of a transform, and `image` may be its input.
IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x", "jpg", "png")
LABEL_KEYS = ("label", "labels", "fine_label", "target", "targets", "y", "cls")

Example = tuple[Any, Any]
"""An unconverted image and its label. The label is None if the item has none."""


def parse_item(item: Any, source_name: str, is_batch: bool = False) -> list[Example]:
    """The examples of one item. An item with four-dimensional images is a batch, whatever `is_batch` says."""
    image, label = _split_item(item, source_name)
    if not (is_batch or getattr(image, "ndim", None) == 4):
        return [(image, label)]
    if label is None:
        return [(single_image, None) for single_image in image]
    labels = label if isinstance(label, list | tuple) or getattr(label, "ndim", 0) > 0 else [label]
    if len(labels) != len(image):
        raise AuditError(f"{source_name}: a batch has {len(image)} images and {len(labels)} labels.")
    return list(zip(image, labels, strict=True))


def convert_item_image(image: Any, source_name: str, image_size: ImageSize | None) -> np.ndarray:
    """A Pillow image, array or tensor as (C, H, W), in the format of `convert_images`."""
    if isinstance(image, Image.Image):
        try:
            image = convert_pil_image(image)
        except (OSError, ValueError) as error:
            raise AuditError(f"{source_name}: cannot read an image ({error}).") from error
    elif not isinstance(image, Tensor):
        image = convert_to_numpy(image, source_name)
    return convert_images(image[None], source_name, image_size)[0].numpy()


def _split_item(item: Any, source_name: str) -> Example:
    if isinstance(item, Mapping):
        image_key = find_key(item, IMAGE_KEYS)
        if image_key is None:
            raise AuditError(
                f"{source_name}: a dict item requires one of the keys {', '.join(IMAGE_KEYS)}, got {list(item)}."
            )
        label_key = find_key(item, LABEL_KEYS)
        return item[image_key], None if label_key is None else item[label_key]
    # A list of lists is an image. Any other list contains fields, like a tuple.
    if isinstance(item, tuple | list) and item and (isinstance(item, tuple) or not isinstance(item[0], list)):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def find_key(mapping: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in mapping), None)
