"""Geometric transforms: swirl, and zoom by cropping or seam carving."""

import math

import torch
from kornia.geometry.transform import remap
from torch import Tensor

from blackbox_audit.defenses.bart_transforms.seams import remove_vertical_seams


def apply_swirl(images: Tensor, strength: Tensor, radius: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Rotate about (`row`, `column`) by `strength` radians, decaying with distance. Parameters have shape (N,)."""
    row, column, strength, radius = (value.to(images.dtype)[:, None, None] for value in (row, column, strength, radius))
    row_offsets = torch.arange(images.shape[2], device=images.device)[:, None] - row
    column_offsets = torch.arange(images.shape[3], device=images.device) - column
    distance = (row_offsets.square() + column_offsets.square()).sqrt()
    angle = strength * (distance * (-5 / math.log(2) / radius)).exp()
    cos, sin = angle.cos(), angle.sin()
    return remap(
        images,
        column + column_offsets * cos - row_offsets * sin,
        row + column_offsets * sin + row_offsets * cos,
        align_corners=True,
    )


def crop_and_resize(images: Tensor, margins: Tensor) -> Tensor:
    """Remove `margins` (N, 4) at the top, bottom, left and right, and resize to the original size."""
    top, bottom, left, right = margins.unbind(1)
    height, width = images.shape[2:]
    return (
        _build_resize_matrices(top, height - bottom, height, images)
        @ images
        @ _build_resize_matrices(left, width - right, width, images).mT
    )


def carve_seams(images: Tensor, vertical_count: Tensor, horizontal_count: Tensor) -> Tensor:
    """Remove `vertical_count` (N,) seams, then `horizontal_count` seams, and resize to the original size."""
    zeros = torch.zeros_like(vertical_count)
    carved_images = remove_vertical_seams(images, vertical_count, padding_row_counts=zeros)
    carved_images = remove_vertical_seams(carved_images.mT, horizontal_count, padding_row_counts=vertical_count).mT
    return crop_and_resize(carved_images, torch.stack([zeros, horizontal_count, zeros, vertical_count], dim=1))


def _build_resize_matrices(start: Tensor, stop: Tensor, size: int, reference: Tensor) -> Tensor:
    """Return matrices (N, 1, size, size) that resize [`start`, `stop`) to `size` pixels: linear, zero-padded."""
    index = torch.arange(size, device=reference.device, dtype=reference.dtype)
    start, stop = (endpoint.to(reference.dtype).view(-1, 1, 1, 1) for endpoint in (start, stop))
    source = start + (index[:, None] + 0.5) * (stop - start) / size - 0.5
    return (1 - (source - index).abs_()).clamp_(min=0) * ((index >= start) & (index < stop)).to(reference.dtype)
