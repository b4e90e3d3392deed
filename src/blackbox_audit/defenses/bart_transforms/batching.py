"""Batched application of a transform to images with different parameters."""

from collections.abc import Callable

import torch
from torch import Tensor


def broadcast_to_pixels(parameter: Tensor) -> Tensor:
    """Reshape a per-image (N,) or per-channel (N, C) `parameter` to broadcast over (N, C, H, W)."""
    return parameter.reshape(len(parameter), -1, 1, 1)


def apply_per_channel(transform: Callable[..., Tensor], images: Tensor, *parameters: Tensor) -> Tensor:
    """Transform each channel as a separate grayscale image. `parameters` have shape (N, C, ...)."""
    planes = images.flatten(0, 1).unsqueeze(1)
    return transform(planes, *(parameter.flatten(0, 1) for parameter in parameters)).reshape(images.shape)


def apply_per_key(transform: Callable[..., Tensor], keys: Tensor, images: Tensor, *parameters: Tensor) -> Tensor:
    """Call `transform(key, images, *parameters)` once per distinct value of `keys` (N,), on the matching rows."""
    result = torch.empty_like(images)
    for key in keys.unique().tolist():
        indices = (keys == key).nonzero()[:, 0]
        arguments = (tensor.index_select(0, indices) for tensor in (images, *parameters))
        result.index_copy_(0, indices, transform(key, *arguments))
    return result


def apply_jointly_or_per_channel(
    transform: Callable[..., Tensor], joint_channels: Tensor, images: Tensor, *parameters: Tensor
) -> Tensor:
    """Use the first channel's parameters where `joint_channels` (N,) is set, and transform per channel elsewhere."""

    def apply_transform(is_joint: bool, images: Tensor, *parameters: Tensor) -> Tensor:
        if is_joint:
            return transform(images, *(parameter[:, 0] for parameter in parameters))
        return apply_per_channel(transform, images, *parameters)

    return apply_per_key(apply_transform, joint_channels & (images.shape[1] > 1), images, *parameters)
