"""The lossy step of JPEG: quantization of the DCT coefficients of each 8x8 block."""

import torch
from torch import Tensor

from blackbox_audit.torch_utils.dct import build_dct_matrix

BLOCK_SIZE = 8


def quantize_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    """Round each block's DCT coefficients to multiples of `steps`, ties to even.

    `planes` is (N, C, H, W) with H and W multiples of 8. `steps` is positive, in the units of
    `planes`, and broadcasts to (N, C, 8, 8). The result is not clipped.
    """
    batch_size, channels = planes.shape[:2]
    # The Kronecker product transforms both axes in one matrix multiplication.
    dct_matrix = build_dct_matrix(BLOCK_SIZE)
    basis = torch.kron(dct_matrix, dct_matrix).to(planes.dtype).to(planes.device)
    tables = steps.to(planes).expand(batch_size, channels, BLOCK_SIZE, BLOCK_SIZE).flatten(2)[:, :, None, None]
    blocks = planes.unfold(2, BLOCK_SIZE, BLOCK_SIZE).unfold(3, BLOCK_SIZE, BLOCK_SIZE).flatten(4)
    quantized_coefficients = tables * (blocks @ basis.T / tables).round()
    return (quantized_coefficients @ basis).unflatten(4, (BLOCK_SIZE, BLOCK_SIZE)).transpose(3, 4).reshape(planes.shape)
