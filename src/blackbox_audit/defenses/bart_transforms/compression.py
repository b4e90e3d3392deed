"""Lossy compression transforms: color precision reduction and JPEG."""

import io
from functools import cache

import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.batching import broadcast_to_pixels
from blackbox_audit.defenses.block_dct import BLOCK_SIZE, quantize_blocks

RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def reduce_precision(images: Tensor, level_count: Tensor) -> Tensor:
    """Round each channel to multiples of 1 / `level_count` (N, C)."""
    scale = broadcast_to_pixels(level_count).to(images.dtype)
    return (images * scale).round_().div_(scale)


def compress_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Simulate JPEG encoding and decoding with 4:2:0 chroma subsampling, at a `quality` (N,) of at least 50."""
    height, width = images.shape[2:]
    tables = _load_standard_tables().to(images.device)
    steps = ((tables * (200 - 2 * broadcast_to_pixels(quality)) + 50) // 100).clamp(min=1)
    padding = (0, -width % (2 * BLOCK_SIZE), 0, -height % (2 * BLOCK_SIZE))
    centered_images = F.pad(images, padding, mode="replicate").mul_(255).round_().sub_(128)
    if images.shape[1] == 1:
        decoded_images = quantize_blocks(centered_images, steps[:, :1])
    else:
        to_ycbcr = images.new_tensor(RGB_TO_YCBCR)
        ycbcr_images = (to_ycbcr @ centered_images.flatten(2)).view(centered_images.shape)
        ycbcr_images[:, :1] = quantize_blocks(ycbcr_images[:, :1], steps[:, :1])
        chroma = quantize_blocks(F.avg_pool2d(ycbcr_images[:, 1:], 2), steps[:, 1:])
        ycbcr_images[:, 1:] = F.interpolate(chroma, scale_factor=2, mode="bilinear")
        decoded_images = (to_ycbcr.inverse() @ ycbcr_images.flatten(2)).view(centered_images.shape)
    return decoded_images.add_(128).round_().clamp_(0, 255).div_(255)[:, :, :height, :width]


@cache
def _load_standard_tables() -> Tensor:
    """Return the luma and chroma quantization tables of the JPEG standard, which quality 50 leaves unscaled."""
    buffer = io.BytesIO()
    Image.new("RGB", (BLOCK_SIZE, BLOCK_SIZE)).save(buffer, "JPEG", quality=50)
    buffer.seek(0)
    tables = JpegImagePlugin.JpegImageFile(buffer).quantization
    return torch.tensor([tables[0], tables[1]]).view(2, BLOCK_SIZE, BLOCK_SIZE)
