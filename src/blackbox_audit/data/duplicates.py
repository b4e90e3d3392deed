"""Detection of test images among the attacker's images."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.data.images import quantize_images_losslessly


def find_duplicate_indices(attacker_images: Tensor, test_images: Tensor, max_kept_count: int) -> Tensor:
    """The indices of the attacker images whose pixels equal those of a test image: ascending, int64, on the CPU.

    The search stops after `max_kept_count` images that are not duplicates. Images are uint8, or float32 in [0, 1].
    Memory is one digest per test image.
    """
    test_digests = {_compute_image_digest(test_images[index]) for index in range(len(test_images))}
    indices: list[int] = []
    for index in range(len(attacker_images)):
        if index - len(indices) == max_kept_count:
            break
        if _compute_image_digest(attacker_images[index]) in test_digests:
            indices.append(index)
    return torch.tensor(indices, dtype=torch.long)


def _compute_image_digest(image: Tensor) -> bytes:
    """An image on the 8-bit grid has the same digest in either dtype."""
    pixels = image.numpy(force=True)
    if pixels.dtype != np.uint8:
        levels = quantize_images_losslessly(pixels)
        pixels = pixels + np.float32(0) if levels is None else levels  # The addition turns -0.0 into 0.0.
    return hashlib.sha256(pixels.tobytes()).digest()
