"""Resizing to `dataset.image_size`, as torchvision's evaluation transform does it."""

import numpy as np
import torch
from PIL import Image

from blackbox_audit.data import limits

ImageSize = tuple[int, int]
"""(height, width) in pixels."""


def validate_target_size(image_size: ImageSize | None) -> None:
    if image_size is not None:
        limits.validate_image_size(*image_size, "dataset.image_size")


def resize_image(image: np.ndarray, image_size: ImageSize | None) -> np.ndarray:
    """Scale a (C, H, W) image until it covers `image_size`, preserving its aspect ratio, and crop the center."""
    if image_size is None or image.shape[1:] == image_size:
        return image
    from torchvision.transforms.functional import center_crop, resize  # The import takes over a second.

    (height, width), (crop_height, crop_width) = image.shape[1:], image_size
    scaled_size = [max(crop_height, crop_width * height // width), max(crop_width, crop_height * width // height)]
    if image.dtype != np.uint8:
        return center_crop(resize(torch.from_numpy(image), scaled_size), image_size).clamp(0, 1).numpy()
    # Pillow rounds differently from torch, and models are evaluated on Pillow's result.
    pil_image = Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    return np.atleast_3d(center_crop(resize(pil_image, scaled_size), image_size)).transpose(2, 0, 1)
