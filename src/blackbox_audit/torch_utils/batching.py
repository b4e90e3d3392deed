"""Batch sizes for attacks and for inference."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

# The activations of 24 images of 28x28 fit in a CPU's cache, while a GPU needs many more to be saturated.
_CPU_BATCH_PIXELS = 24 * 28 * 28
_ACCELERATOR_BATCH_PIXELS = 1024 * 32 * 32
# Inference stores no activations for a backward pass, so its batches can be larger.
_CPU_INFERENCE_BATCH_PIXELS = 128 * 32 * 32
_ACCELERATOR_INFERENCE_BATCH_PIXELS = 2048 * 32 * 32
# Every batch reads all the parameters, so a large model needs larger batches.
_PARAMETERS_PER_PIXEL = 100
# Winograd's method reads 3x3 filters at four times their size. Beyond the maximum, activations cost more than filters.
_FILTER_WEIGHTS_PER_PIXEL = 25
_MAX_FILTER_BATCH_PIXELS = 8 * 224 * 224
# A deep model has a high fixed cost per pass, and on one thread torch uses oneDNN for 1x1 filters only from 16 images.
_DEEP_MODEL_CONVOLUTIONS = 16
_DEEP_MODEL_MAX_BATCH_PIXELS = 32 * 96 * 96
_SUFFICIENT_BATCH_SIZE = 32  # amortizes both the filters and the depth
# Below this batch count, rounding it up to a power of two balances the load across cores.
_MAX_ROUNDED_BATCH_COUNT = 16


def split_into_batches(model: nn.Module, images: Tensor, device: torch.device) -> list[slice]:
    """Split `images` into slices whose lengths differ by at most 1, independently of the thread count."""
    image_pixels = math.prod(images.shape[2:])
    batch_pixels = _select_cpu_batch_pixels(model, image_pixels) if device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS
    batch_count = math.ceil(len(images) / max(1, batch_pixels // image_pixels))
    if device.type == "cpu" and 0 < batch_count < _MAX_ROUNDED_BATCH_COUNT:
        batch_count = min(len(images), 2 ** math.ceil(math.log2(batch_count)))
    boundaries = [len(images) * index // max(batch_count, 1) for index in range(batch_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def get_inference_batch_size(images: Tensor) -> int:
    """Return the batch size for inference on `images`, or for the gradients of small networks."""
    batch_pixels = _CPU_INFERENCE_BATCH_PIXELS if images.is_cpu else _ACCELERATOR_INFERENCE_BATCH_PIXELS
    return max(1, batch_pixels // images.shape[2:].numel())


def compute_batch_size(max_elements: int, images: Tensor) -> int:
    """Return the number of `images` that have at most `max_elements` values together, and at least 1."""
    return max(1, max_elements // images.shape[1:].numel())


def _select_cpu_batch_pixels(model: nn.Module, image_pixels: int) -> int:
    filter_sizes = [weight.numel() for weight in model.parameters() if weight.ndim == 4]
    filter_pixels = min(sum(filter_sizes) // _FILTER_WEIGHTS_PER_PIXEL, _MAX_FILTER_BATCH_PIXELS)
    depth_pixels = _DEEP_MODEL_MAX_BATCH_PIXELS if len(filter_sizes) >= _DEEP_MODEL_CONVOLUTIONS else 0
    return max(
        _CPU_BATCH_PIXELS,
        sum(map(Tensor.numel, model.parameters())) // _PARAMETERS_PER_PIXEL,
        min(max(filter_pixels, depth_pixels), _SUFFICIENT_BATCH_SIZE * image_pixels),
    )
