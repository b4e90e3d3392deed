"""The discrete cosine transform as a matrix."""

import math

import torch
from torch import Tensor


def build_dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II of length `size` in float64, one frequency in each row."""
    indices = torch.arange(size, dtype=torch.float64)
    matrix = torch.cos(math.pi / size * indices[:, None] * (indices + 0.5))
    return matrix / matrix.norm(dim=1, keepdim=True)
