"""A preallocated array that is filled one image at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.data import limits
from blackbox_audit.errors import AuditError


class ImageBuffer:
    """Stores uint8 until it receives a float32 image, and one channel until it receives an RGB image."""

    def __init__(self, source_name: str, expected_count: int = 1) -> None:
        self.source_name, self.expected_count = source_name, max(expected_count, 1)
        self.image_count = 0

    def append_image(self, image: np.ndarray) -> None:
        self.write_image(self.image_count, image)

    def write_image(self, index: int, image: np.ndarray) -> None:
        """Store a (C, H, W) image, uint8 or float32. `index` is at most `image_count`."""
        if self.image_count == 0:
            self._images = self._allocate_array((self.expected_count, *image.shape), image.dtype)
        capacity, channel_count, height, width = self._images.shape
        if image.shape[1:] != (height, width):
            raise AuditError(
                f"{self.source_name}: all images must have one size, got {height}x{width} and "
                f"{image.shape[1]}x{image.shape[2]} (height x width). Set dataset.image_size to resize them."
            )
        shape = capacity, max(channel_count, len(image)), height, width
        dtype = np.promote_types(self._images.dtype, image.dtype)
        if (shape, dtype) != (self._images.shape, self._images.dtype):
            previous_images, self._images = self._images, self._allocate_array(shape, dtype)
            for previous_index in range(self.image_count):
                self._copy_image(previous_index, previous_images[previous_index])
        if index == capacity:
            limits.validate_image_count(index + 1, self.source_name)
            limits.validate_byte_count((index + 1) * self._images[0].nbytes, self.source_name)
            self._set_capacity(min(capacity + capacity // 16 + 1, limits.MAX_IMAGE_COUNT))
        self._copy_image(index, image)
        self.image_count = max(self.image_count, index + 1)

    def to_tensor(self) -> Tensor:
        """The stored images, without a copy. The buffer must not be written afterwards."""
        limits.validate_image_count(self.image_count, self.source_name)
        self._set_capacity(self.image_count)
        return torch.from_numpy(self._images)

    def _allocate_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        limits.validate_image_count(shape[0], self.source_name)
        limits.validate_byte_count(math.prod(shape) * dtype.itemsize, self.source_name)
        return np.empty(shape, dtype)

    def _set_capacity(self, capacity: int) -> None:
        # realloc remaps a large block without copying it. No view of the array outlives a method call.
        self._images.resize((capacity, *self._images.shape[1:]), refcheck=False)

    def _copy_image(self, index: int, image: np.ndarray) -> None:
        self._images[index] = image if image.dtype == self._images.dtype else image / np.float32(255)
