"""Projected gradient ascent on an ensemble of frozen models, used by every attack of the standard suite."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blackbox_audit.attacks.norms import L2, Norm
from blackbox_audit.attacks.targets import compute_ensemble_logits, compute_target_log_odds, select_candidate_targets
from blackbox_audit.torch_utils.batching import get_inference_batch_size

_NOISE_SCALE = 0.7  # standard deviation of the noise on a gradient's input, relative to a full perturbation
_IMAGE_SIZE_PER_SHIFT = 40  # A gradient's input is shifted by up to one pixel for each 40 of its size.
_RANKING_STEPS = 2
_MIN_BATCH_SIZE = 4


class AscentResult(NamedTuple):
    adversarial: Tensor
    gradient: Tensor  # the sum of the normalized gradients of all steps


@dataclass(frozen=True)
class EnsembleAscent:
    """With `augment`, each gradient is taken at a randomly perturbed input, which makes the examples transfer."""

    models: Sequence[nn.Module]
    norm: Norm
    augment: bool = True

    def maximize_log_odds(
        self,
        clean_images: Tensor,
        target_mask: Tensor,
        eps: float | Tensor,
        steps: int,
        start: Tensor | None = None,
        path_length: float = 4.0,
        filter_perturbation: Callable[[Tensor], Tensor] | None = None,
    ) -> AscentResult:
        """Take `steps` decreasing steps of total length `path_length * eps`, within `eps` of `clean_images`.

        `filter_perturbation` is a linear contraction, such as a blur, that is applied to the perturbation.
        """

        def apply_filter(images: Tensor) -> Tensor:
            if filter_perturbation is None:
                return images
            return (clean_images + filter_perturbation(images - clean_images)).clamp(0, 1)

        iterate, gradient_sum = clean_images if start is None else start, torch.zeros_like(clean_images)
        for step in range(steps):
            gradient = self.compute_gradient(apply_filter(iterate), target_mask, eps)
            gradient = filter_perturbation(gradient) if filter_perturbation else gradient
            gradient_sum += L2.compute_step(gradient)
            step_size = eps * min(1.0, 2 * path_length * (steps - step) / (steps * (steps + 1)))
            direction = self.norm.compute_step(mask_saturated_pixels(gradient, iterate))
            iterate = self.norm.project_onto_ball(iterate + step_size * direction, clean_images, eps)
        return AscentResult(apply_filter(iterate), gradient_sum)

    def rank_targets(self, clean_images: Tensor, target_mask: Tensor, eps: float) -> Tensor:
        """Return one-hot masks (targets, N, classes) of candidate targets, sorted by the result of a short attack."""
        candidates = select_candidate_targets(self.compute_logits(clean_images), target_mask)
        trials = (self.maximize_log_odds(clean_images, mask, eps, _RANKING_STEPS, path_length=1) for mask in candidates)
        log_odds = [
            compute_target_log_odds(self.compute_logits(trial.adversarial), mask)
            for trial, mask in zip(trials, candidates, strict=True)
        ]
        return candidates.take_along_dim(torch.stack(log_odds).argsort(0, descending=True)[:, :, None], 0)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        batches = images.split(get_gradient_batch_size(images))
        return torch.cat([compute_ensemble_logits(self.models, batch) for batch in batches], 1)

    def compute_gradient(self, images: Tensor, target_mask: Tensor, eps: float | Tensor) -> Tensor:
        if self.augment:
            pixel_scale = eps * self.norm.compute_pixel_scale(images.shape[1:])
            images = images + _NOISE_SCALE * pixel_scale * torch.randn_like(images)
        batch_size = get_gradient_batch_size(images)
        max_shift = min(images.shape[2:]) // _IMAGE_SIZE_PER_SHIFT if self.augment else 0
        gradients = []
        for batch, batch_mask in zip(images.split(batch_size), target_mask.split(batch_size), strict=True):
            batch = batch.detach().requires_grad_()
            inputs = batch.roll(torch.randint(-max_shift, max_shift + 1, (2,)).tolist(), (2, 3)) if max_shift else batch
            log_odds = compute_target_log_odds(compute_ensemble_logits(self.models, inputs), batch_mask)
            gradients.append(torch.autograd.grad(log_odds.sum(), batch)[0])
        return torch.cat(gradients)


def mask_saturated_pixels(direction: Tensor, images: Tensor) -> Tensor:
    """Zero `direction` where it points out of [0, 1], so that clipping does not shorten an L2 step."""
    return direction.masked_fill((images <= 0) & (direction < 0) | (images >= 1) & (direction > 0), 0)


def get_gradient_batch_size(images: Tensor) -> int:
    return max(get_inference_batch_size(images), _MIN_BATCH_SIZE)
