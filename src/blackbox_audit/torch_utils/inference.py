"""Batched inference."""

from collections.abc import Callable

import torch
from torch import Tensor

from blackbox_audit.torch_utils.batching import get_inference_batch_size
from blackbox_audit.torch_utils.images import to_float_images


@torch.no_grad()
def predict_in_batches(function: Callable[[Tensor], Tensor], images: Tensor, samples_per_image: int = 1) -> Tensor:
    """Apply `function` to float batches of `images`. `function` evaluates `samples_per_image` variants of each."""
    batch_size = max(1, get_inference_batch_size(images) // samples_per_image)
    return torch.cat([function(to_float_images(batch)) for batch in images.split(batch_size)])
