"""Rounding to the 8-bit grid, so that a query or an adversarial example is an image that a PNG file can store."""

import torch
from torch import Tensor

from blackbox_audit.attacks.norms import Norm
from blackbox_audit.constants import MAX_LEVEL
from blackbox_audit.torch_utils.images import normalize_levels

_DISTANCE_TOLERANCE = 5e-7  # float32 rounding of a difference of two levels
_BISECTION_STEPS = 10


def is_8_bit(images: Tensor) -> bool:
    """Return whether every pixel of the float `images` is a multiple of 1/255."""
    return torch.equal(quantize_images(images), images)


def quantize_images(images: Tensor, thresholds: Tensor | float = 0.5) -> Tensor:
    """Round up each pixel whose fractional level is at least `1 - thresholds`, and clip to [0, 1]."""
    return normalize_levels((images * MAX_LEVEL).add_(thresholds).floor_().clamp_(0, MAX_LEVEL))


def sample_dither_thresholds(image: Tensor) -> Tensor:
    """Sample thresholds for unbiased rounding. The margins keep a pixel that is already on the grid at its level."""
    return torch.empty_like(image).uniform_(0.001, 0.999)


def quantize_within_eps(adversarial_images: Tensor, clean_images: Tensor, eps: float, norm: Norm) -> Tensor:
    """Round `adversarial_images`, shrinking perturbations that would exceed `eps`. `clean_images` must be 8-bit."""

    def is_within_eps(images: Tensor) -> Tensor:
        return (norm.compute_distance(images - clean_images) <= eps + _DISTANCE_TOLERANCE).view(-1, 1, 1, 1)

    rounded_images = quantize_images(adversarial_images)
    is_valid = is_within_eps(rounded_images)
    if is_valid.all():
        return rounded_images
    valid_scale = is_valid.to(clean_images.dtype)
    for step in range(1, _BISECTION_STEPS + 1):
        scale = (valid_scale + 0.5**step).clamp_max(1)
        valid_scale = scale.where(
            is_within_eps(quantize_images(clean_images.lerp(adversarial_images, scale))), valid_scale
        )
    return quantize_images(clean_images.lerp(adversarial_images, valid_scale))
