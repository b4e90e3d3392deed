"""Flips, shifts and rotations of images."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample


def apply_random_affine_transform(images: Tensor, max_shift: float, max_degrees: float) -> Tensor:
    row_shifts, column_shifts, angles = torch.rand(3, len(images), device=images.device) * 2 - 1
    return apply_affine_transform(
        images, row_shifts * max_shift, column_shifts * max_shift, angles * math.radians(max_degrees)
    )


def apply_affine_transform(images: Tensor, row_shifts: Tensor, column_shifts: Tensor, angles: Tensor) -> Tensor:
    """Shift each image by pixels, then rotate it counterclockwise about the center. The fill value is 0."""
    height, width = images.shape[2:]
    cos, sin = angles.cos(), angles.sin()
    # Grid coordinates span [-1, 1] on both axes, regardless of the aspect ratio.
    x_row = [cos, -sin * height / width, -2 * column_shifts / width]
    y_row = [sin * width / height, cos, -2 * row_shifts / height]
    with torch.autocast(images.device.type, enabled=False):  # bfloat16 cannot resolve adjacent grid positions.
        grid = affine_grid(torch.stack(x_row + y_row, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
        return grid_sample(images, grid, align_corners=False)


def augment_images(images: Tensor, flip: bool, max_shift: int) -> Tensor:
    """Apply a random horizontal flip and a random translation of up to `max_shift` pixels to each image."""
    if flip:
        images = torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)
    if max_shift:
        images = shift_images(images, torch.randint(-max_shift, max_shift + 1, (len(images), 2), device=images.device))
    return images


def shift_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Translate each image by its (down, right) row of `offsets`, with edge padding."""
    for axis, offset in zip((2, 3), offsets.T, strict=True):
        size = images.shape[axis]
        source_indices = (torch.arange(size, device=images.device) - offset[:, None]).clamp_(0, size - 1)
        images = images.gather(axis, source_indices[:, None].unsqueeze(5 - axis).expand_as(images))
    return images
