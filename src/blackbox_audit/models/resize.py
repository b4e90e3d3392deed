"""Bicubic resizing with a deterministic backward pass on every device."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate


class BicubicResize(nn.Module):
    """Resize images (N, C, *input_size) to `output_size`, with aligned corners and no clipping.

    On CUDA, the backward pass of `interpolate` accumulates with atomic additions in no fixed order. The resize is
    linear and separable, so accelerators compute it as two matrix products instead.
    """

    row_matrix: Tensor
    column_matrix: Tensor

    def __init__(self, input_size: tuple[int, int], output_size: tuple[int, int]) -> None:
        super().__init__()
        self.input_size, self.output_size = input_size, output_size
        self.register_buffer("row_matrix", _build_resize_matrix(input_size[0], output_size[0]), persistent=False)
        self.register_buffer("column_matrix", _build_resize_matrix(input_size[1], output_size[1]), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.input_size == self.output_size:
            return images
        return _interpolate_bicubic(images, self.output_size) if images.is_cpu else self.apply_matrices(images)

    def apply_matrices(self, images: Tensor) -> Tensor:
        # Autocast would round the pixels to bfloat16, which it does not do for `interpolate`.
        with torch.autocast(images.device.type, enabled=False):
            return self.row_matrix @ images.to(self.row_matrix.dtype) @ self.column_matrix.T


def _build_resize_matrix(input_length: int, output_length: int) -> Tensor:
    """Return the (output_length, input_length) matrix of the resize along one axis."""
    return _interpolate_bicubic(torch.eye(input_length)[None, None], (output_length, input_length))[0, 0]


def _interpolate_bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    return interpolate(images, size, mode="bicubic", align_corners=True)
