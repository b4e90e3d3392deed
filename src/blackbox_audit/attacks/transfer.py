"""The multi-budget attack: gradient ascent on an ensemble at increasing budgets, then with other targets and filters.

On surrogates it is the transfer attack. On the undefended model or on the defense itself it gives a reference row.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from blackbox_audit.attacks.ensemble import AscentResult, EnsembleAscent
from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.attacks.quantization import is_8_bit, quantize_within_eps
from blackbox_audit.attacks.selection import CandidateSelector, SelectionResult
from blackbox_audit.attacks.targets import build_target_mask
from blackbox_audit.attacks.validation import validate_inputs, validate_minimum
from blackbox_audit.constants import MAX_LEVEL
from blackbox_audit.torch_utils.freezing import freeze_models
from blackbox_audit.torch_utils.runner import ProgressCallback

_BUDGET_OCTAVE_COUNT = 4  # The smallest budget is at least eps / 16.
_TARGET_COUNT = 3
_SPARSE_FRACTION = 0.15


def run_multi_budget_attack(
    selector: CandidateSelector,
    models: Sequence[nn.Module],
    images: Tensor,
    labels: Tensor,
    num_classes: int,
    eps: float,
    steps: int,
    *,
    norm: str = "linf",
    augment: bool = True,
    targeted: bool = False,
    progress: ProgressCallback | None = None,
) -> SelectionResult:
    """Submit candidates to `selector`, smallest budget first, each for the images that are still pending."""
    validate_inputs(images, labels)
    validate_minimum(0, eps=eps, steps=steps)
    ascent, is_quantized = EnsembleAscent(models, get_norm(norm), augment), is_8_bit(images)
    target_mask = build_target_mask(labels, num_classes, targeted)
    iterates, gradients = images.clone(), torch.zeros_like(images)

    def submit_candidates(indices: Tensor, radius: float, result: AscentResult, is_default: bool = False) -> None:
        candidates = result.adversarial
        iterates[indices], gradients[indices] = result
        if is_quantized:
            candidates = quantize_within_eps(candidates, images[indices], radius, ascent.norm)
        selector.submit_candidates(indices, candidates, is_default)
        if progress:
            progress(len(indices) - len(selector.pending_indices))

    short_steps, half_steps = math.ceil(steps / 10), math.ceil(steps / 2)
    with freeze_models(*models):
        for radius in list_intermediate_budgets(eps, is_quantized):
            if len(indices := selector.pending_indices):
                result = ascent.maximize_log_odds(
                    images[indices], target_mask[indices], radius, short_steps, iterates[indices], path_length=1
                )
                submit_candidates(indices, radius, result)
        if len(indices := selector.pending_indices):
            result = ascent.maximize_log_odds(images[indices], target_mask[indices], eps, steps)
            submit_candidates(indices, eps, result, is_default=True)

        # A defense that votes or rejects requires confidence in one incorrect class, and the nearest one is unknown.
        if not targeted and len(ranked_indices := selector.pending_indices):
            ranked_masks = ascent.rank_targets(images[ranked_indices], target_mask[ranked_indices], eps)
            for ranked_mask in ranked_masks[:_TARGET_COUNT]:
                if len(indices := selector.pending_indices):
                    candidate_mask = target_mask.index_put((ranked_indices,), ranked_mask)[indices]
                    result = ascent.maximize_log_odds(images[indices], candidate_mask, eps, half_steps)
                    submit_candidates(indices, eps, result)

        # A detector often rejects a dense sign pattern, and accepts a sparse or a smooth one.
        for build_filter in (_build_sparse_filter, lambda gradient: _blur_images):
            if len(indices := selector.pending_indices):
                perturbation_filter = build_filter(gradients[indices])
                result = ascent.maximize_log_odds(
                    images[indices], target_mask[indices], eps, 2 * short_steps, filter_perturbation=perturbation_filter
                )
                submit_candidates(indices, eps, result)
    return selector.result


def list_intermediate_budgets(eps: float, is_quantized: bool) -> list[float]:
    """Return the budgets below `eps` from the series 1, 1.5, 2, 3, 4, 6, ... levels, whole levels if `is_quantized`.

    The series is fixed, so that runs with different `eps` share their budgets.
    """
    if eps == 0:
        return []
    eps_levels = eps * MAX_LEVEL
    top_exponent = math.floor(math.log2(eps_levels))
    exponents = range(top_exponent - _BUDGET_OCTAVE_COUNT, top_exponent + 1)
    levels = [factor * 2.0**exponent for exponent in exponents for factor in (1, 1.5)]
    return [
        level / MAX_LEVEL
        for level in levels
        if eps_levels / 2**_BUDGET_OCTAVE_COUNT <= level < 0.99 * eps_levels
        and (level.is_integer() or not is_quantized)
    ]


def _build_sparse_filter(gradient: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that keeps only the elements at which `gradient` is largest."""
    magnitudes = gradient.abs()
    thresholds = magnitudes.flatten(1).topk(math.ceil(_SPARSE_FRACTION * gradient[0].numel())).values[:, -1]
    return partial(torch.mul, other=magnitudes >= thresholds.view(-1, 1, 1, 1))


def _blur_images(images: Tensor) -> Tensor:
    return avg_pool2d(images, 3, stride=1, padding=1)
