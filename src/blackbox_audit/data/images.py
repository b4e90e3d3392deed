"""Validation of image arrays, and their conversion to the format of `Dataset`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.data import limits
from blackbox_audit.data.image_buffer import ImageBuffer
from blackbox_audit.data.numpy_conversion import convert_to_numpy
from blackbox_audit.data.resize import ImageSize, resize_image
from blackbox_audit.errors import AuditError

# Grayscale, RGB and RGBA. All are below MIN_IMAGE_SIZE, so the channel axis is unambiguous.
CHANNEL_COUNTS = (1, 3, 4)
_BATCH_ELEMENT_COUNT = 2**20
_FLOAT32_TOLERANCE = 4 * float(np.finfo(np.float32).eps)


def convert_images(values: Any, source_name: str, image_size: ImageSize | None = None) -> Tensor:
    """Contiguous (N, 1 or 3, H, W) on the CPU: uint8 if all pixels are on the 8-bit grid, else float32 in [0, 1].

    Images that already have this format are not copied, so the result must not be modified.
    """
    images = values if isinstance(values, Tensor) else convert_to_numpy(values, source_name)
    validate_image_shape(tuple(images.shape), source_name, image_size)
    if image_size is None or image_size == _get_image_shape(tuple(images.shape))[1:]:
        pixels = _convert_pixels(images, source_name)
        # An axis of length 1 may have any stride, including one that torch rejects. Flattening resets it.
        return torch.from_numpy(pixels.reshape(-1)).view(pixels.shape)
    buffer = ImageBuffer(source_name, len(images))
    for index in range(len(images)):
        buffer.append_image(resize_image(_convert_pixels(images[index : index + 1], source_name)[0], image_size))
    return buffer.to_tensor()


def validate_image_shape(shape: tuple[int, ...], source_name: str, image_size: ImageSize | None = None) -> None:
    """The limits apply to the uint8 images after resizing to `image_size`."""
    has_channel_axis = len(shape) == 4 and shape[_get_channel_axis(shape)] in CHANNEL_COUNTS
    if not (len(shape) == 3 or has_channel_axis) or 0 in shape[1:]:
        raise AuditError(
            f"{source_name}: expected images of shape (N, C, H, W), (N, H, W, C) or (N, H, W), with 1, 3 or 4 "
            f"channels, but the shape is {shape}."
        )
    channel_count, height, width = _get_image_shape(shape)
    height, width = image_size or (height, width)
    limits.validate_image_size(height, width, source_name)
    limits.validate_image_count(shape[0], source_name)
    limits.validate_byte_count(shape[0] * channel_count * height * width, source_name)


def quantize_images_losslessly(pixels: np.ndarray, machine_epsilon: float = 0.0) -> np.ndarray | None:
    """Floats in [0, 1] as uint8 if each is k/255 up to rounding at `machine_epsilon` or in float32, else None."""
    scaled_pixels = np.multiply(pixels, 255, dtype=np.float32)
    levels = np.rint(scaled_pixels)
    tolerance = levels * machine_epsilon + 255 * _FLOAT32_TOLERANCE
    return levels.astype(np.uint8) if (np.abs(scaled_pixels - levels) <= tolerance).all() else None


def _convert_pixels(images: Tensor | np.ndarray, source_name: str) -> np.ndarray:
    if images.dtype == (torch.uint8 if isinstance(images, Tensor) else np.uint8):
        return np.require(_read_channels_first(images, source_name), requirements=["C", "W", "A"])
    if (quantized_images := _quantize_in_batches(images, source_name)) is not None:
        return quantized_images
    limits.validate_byte_count(4 * math.prod(images.shape), source_name)
    pixels = _read_channels_first(images, source_name)
    _validate_pixel_range(pixels, source_name)
    return np.require(pixels, np.float32, ["C", "W", "A"])


def _quantize_in_batches(images: Tensor | np.ndarray, source_name: str) -> np.ndarray | None:
    """None as soon as one batch is off the 8-bit grid."""
    image_shape = _get_image_shape(tuple(images.shape))
    quantized_images = np.empty((len(images), *image_shape), np.uint8)
    batch_size = max(1, _BATCH_ELEMENT_COUNT // math.prod(image_shape))
    for start in range(0, len(images), batch_size):
        batch = _read_channels_first(images[start : start + batch_size], source_name)
        _validate_pixel_range(batch, source_name)
        levels = quantize_images_losslessly(batch, _get_machine_epsilon(images)) if batch.dtype.kind == "f" else batch
        if levels is None:
            return None
        quantized_images[start : start + batch_size] = levels
    return quantized_images


def _get_machine_epsilon(images: Tensor | np.ndarray) -> float:
    return torch.finfo(images.dtype).eps if isinstance(images, Tensor) else float(np.finfo(images.dtype).eps)


def _read_channels_first(images: Tensor | np.ndarray, source_name: str) -> np.ndarray:
    """An (N, C, H, W) view without the alpha channel."""
    array = convert_to_numpy(images, source_name)
    return array[:, None] if array.ndim == 3 else np.moveaxis(array, _get_channel_axis(array.shape), 1)[:, :3]


def _get_channel_axis(shape: tuple[int, ...]) -> int:
    return 1 if shape[1] in CHANNEL_COUNTS else 3


def _get_image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(C, H, W) of one converted image of a batch of `shape`."""
    if len(shape) == 3:
        return 1, shape[1], shape[2]
    height, width = shape[2:] if _get_channel_axis(shape) == 1 else shape[1:3]
    return min(shape[_get_channel_axis(shape)], 3), height, width


def _validate_pixel_range(pixels: np.ndarray, source_name: str) -> None:
    message_prefix = f"{source_name}: expected floats in [0, 1] or integers in [0, 255]"
    minimum, maximum = pixels.min(), pixels.max()
    if pixels.dtype.kind == "b":
        raise AuditError(f"{message_prefix}, got booleans. Convert them to floats.")
    if np.isnan(minimum):
        raise AuditError(f"{message_prefix}, got NaN.")
    if pixels.dtype.kind != "f":
        if minimum < 0 or maximum > 255:
            raise AuditError(f"{message_prefix}, got integers from {minimum} to {maximum}.")
    elif minimum < 0 or maximum > 1:
        raise AuditError(
            f"{message_prefix}, got floats from {minimum!s} to {maximum!s}. "
            "Scale the pixels to [0, 1], and move any normalization (transforms.Normalize) into the defense."
        )
