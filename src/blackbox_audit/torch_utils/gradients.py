"""Logits and input gradients of a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.images import find_float_parameter
from blackbox_audit.torch_utils.kernels import KernelCache, KernelState, use_frozen_kernels
from blackbox_audit.torch_utils.model_outputs import (
    MIN_PROBABILITY_SAMPLE_COUNT,
    ScoreFormat,
    extract_logits,
    extract_scores,
    infer_is_probability,
)


@dataclass(frozen=True)
class _ModelBinding:
    model: nn.Module
    worker_model: nn.Module
    score_format: ScoreFormat
    kernel_state: KernelState


_binding: ContextVar[_ModelBinding | None] = ContextVar("model_binding", default=None)


@contextmanager
def bind_model(
    model: nn.Module, worker_model: nn.Module, score_format: ScoreFormat, kernel_cache: KernelCache | None
) -> Iterator[None]:
    """In this thread, make `compute_logits(model, ...)` call `worker_model`: the frozen `model` or a copy of it."""
    with use_frozen_kernels(kernel_cache) as kernel_state:
        token = _binding.set(_ModelBinding(model, worker_model, score_format, kernel_state))
        try:
            yield
        finally:
            _binding.reset(token)


def compute_logits(model: nn.Module, images: Tensor, approximate: bool = False) -> Tensor:
    """Return logits (N, classes) in the dtype of `images`, whatever the model's dtype and output format.

    Probabilities are detected only under `bind_model`. For `approximate`, see `KernelState`.
    """
    binding, score_format = _binding.get(), ScoreFormat(is_probability=False)
    if binding:
        binding.kernel_state.begin_forward_pass(images, approximate)
        if binding.model is model:
            model, score_format = binding.worker_model, binding.score_format
    output = _call_model(model, images)
    if score_format.is_probability is None:
        _infer_ambiguous_score_format(model, images, output, score_format)
    return extract_logits(output, len(images), score_format).to(images.dtype)


def compute_input_gradient(
    model: nn.Module, images: Tensor, loss_function: Callable[[Tensor], Tensor], approximate: bool = False
) -> Tensor:
    """Return the gradient of the summed `loss_function(logits)` with respect to `images`."""
    images = images.detach().requires_grad_()
    return torch.autograd.grad(loss_function(compute_logits(model, images, approximate)).sum(), images)[0]


def _call_model(model: nn.Module, images: Tensor) -> object:
    weight = find_float_parameter(model)
    return model(images if weight is None else images.to(weight.dtype))


def _infer_ambiguous_score_format(model: nn.Module, images: Tensor, output: object, score_format: ScoreFormat) -> None:
    """If `output` alone does not determine `score_format`, infer it with the scores of extreme images as well.

    The single logits of similar images can all lie in [0, 1], and the logits of a few images can sum to 1 by chance.
    """
    scores = extract_scores(output, len(images)).detach()
    if scores.shape[1] > 1 and (len(scores) >= MIN_PROBABILITY_SAMPLE_COUNT or not infer_is_probability(scores)):
        return
    probe_count = 2 * MIN_PROBABILITY_SAMPLE_COUNT
    noise = torch.rand(probe_count, *images.shape[1:], generator=torch.Generator().manual_seed(0))
    extreme_images = (noise < torch.linspace(0, 1, probe_count).view(-1, 1, 1, 1)).to(images)  # from black to white
    with use_frozen_kernels(None):
        extreme_scores = [
            extract_scores(_call_model(model, batch), len(batch)).detach()
            for batch in extreme_images.split(len(images))
        ]
    scores = torch.cat([scores, *extreme_scores])
    # Per-image standardization yields NaN for a constant image.
    score_format.is_probability = infer_is_probability(scores[~scores.isnan().any(1)])
