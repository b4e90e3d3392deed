"""Random samples from torch's global generator."""

import torch
from torch import Tensor

from blackbox_audit.torch_utils.images import to_float_images


def sample_images(images: Tensor, image_count: int) -> Tensor:
    """Sample `image_count` of `images` with replacement, as floats."""
    return to_float_images(images[torch.randint(len(images), (image_count,), device=images.device)])


def sample_signs(reference: Tensor) -> Tensor:
    """Sample -1 or 1 for each element of `reference`, in its dtype."""
    return 2 * torch.randint_like(reference, 2) - 1
