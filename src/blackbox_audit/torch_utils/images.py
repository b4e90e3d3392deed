"""Conversion of image tensors between dtypes and devices."""

import torch
from torch import Tensor, nn


def to_float_images(images: Tensor) -> Tensor:
    """Convert uint8 images to float32 in [0, 1]. Float images are returned unchanged."""
    return normalize_levels(images.float()) if images.dtype == torch.uint8 else images


def from_float_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Invert `to_float_images`: round `images` to uint8 if that is `dtype`, and otherwise return them unchanged."""
    return (images * 255).round_().byte() if dtype == torch.uint8 else images


def normalize_levels(levels: Tensor) -> Tensor:
    """Divide the float `levels` by 255 in place, with the same result on every device."""
    # CUDA replaces a division by a Python number with a multiplication by its reciprocal, which rounds differently.
    return levels.div_(levels.new_full((), 255))


def round_toward_reference(images: Tensor, reference: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `images` to `dtype` without moving any pixel away from `reference`, which `dtype` represents exactly."""
    if images.dtype == dtype:
        return images
    rounded_images = images.to(dtype)
    is_farther = (rounded_images - reference).abs() > (images - reference).abs()
    return rounded_images.nextafter(reference.to(dtype)).where(is_farther, rounded_images)


def find_float_parameter(module: nn.Module) -> Tensor | None:
    """Return the parameter that determines the dtype of `module`'s inputs."""
    return next((weight for weight in module.parameters() if weight.is_floating_point()), None)


def copy_images_to_module(images: Tensor, module: nn.Module | None) -> Tensor:
    """Return a contiguous copy with the device and dtype of the weights, or in float32 on the CPU without any."""
    weight = None if module is None else find_float_parameter(module)
    device, dtype = ("cpu", torch.float32) if weight is None else (weight.device, weight.dtype)
    return images.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
