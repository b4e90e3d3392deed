"""The guided attack: a hard-label search that starts from the surrogates' gradient and corrects it with queries.

For each image it keeps an estimate of the decision boundary's normal, which gives the direction of the perturbation,
and a radius that tracks the boundary along that direction. As the estimate improves, the radius falls to `eps`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blackbox_audit.attacks.ensemble import EnsembleAscent, mask_saturated_pixels
from blackbox_audit.attacks.norms import L2, Norm, get_norm
from blackbox_audit.attacks.quantization import is_8_bit, quantize_images, quantize_within_eps, sample_dither_thresholds
from blackbox_audit.attacks.query.normal_filter import (
    CosineBasis,
    NormalFilter,
    build_default_spectrum,
    estimate_spectrum,
)
from blackbox_audit.attacks.targets import build_target_mask, is_attack_success
from blackbox_audit.attacks.validation import validate_inputs, validate_minimum
from blackbox_audit.constants import NULL
from blackbox_audit.torch_utils.freezing import freeze_models
from blackbox_audit.torch_utils.runner import ProgressCallback

# For each attempt: the budget of the attack on the surrogates, and the first radius, as multiples of eps.
ATTEMPTS = ((1.0, 1.0), (2.0, 0.5), (4.0, 1.0), (0.5, 0.25), (8.0, 2.0))
START_RADIUS_GROWTH = 1.07  # per query, until one succeeds
PRIOR_CORRELATION = 0.4  # assumed between the surrogates' gradient and the normal
RANDOM_PRIOR_CORRELATION = 0.1  # the same for a random direction, without surrogates
RANDOM_DIRECTION_COUNT = 4
PROBE_SCALE = 0.5  # relative to the perturbation
RADIUS_STEP = 0.005  # relative, per query
GUIDANCE_INTERVAL = 16  # iterations between additions of the surrogates' gradient at the boundary point
GUIDANCE_WEIGHT = 0.1
GUIDANCE_TIME_CONSTANT = 200  # in iterations; the weight decays as the query-based estimate improves
MIN_GUIDED_REJECTION_RATE = 0.2
TEST_INTERVAL = 8  # iterations between queries within eps
TEST_RADIUS_RATIO = 1.15  # Above this multiple of eps, a query within eps is unlikely to succeed.
MAX_CONSECUTIVE_FAILURES = 25
RANDOMIZED_CONFIRMATIONS = 20  # consecutive successes that end the search on a randomized defense


class GuidedResult(NamedTuple):
    adversarial: Tensor
    queries: Tensor  # query count per image
    found_at: Tensor  # the number of the query that first succeeded with `adversarial`
    started: Tensor  # whether any query succeeded, at any radius
    first_predictions: Tensor  # the prediction for `adversarial` if it succeeded, else NULL


def run_guided_attack(
    query_oracle: Callable[[Tensor], Tensor],
    is_randomized: bool,
    surrogates: Sequence[nn.Module],
    images: Tensor,
    labels: Tensor,
    num_classes: int,
    eps: float,
    steps: int,
    queries: int,
    *,
    norm: str = "linf",
    targeted: bool = False,
    progress: ProgressCallback | None = None,
) -> GuidedResult:
    """Attack each image with at most `queries` queries. `surrogates` may be empty.

    `query_oracle` returns a label per image, negative for a rejection. A new attempt starts if the search finds no
    boundary, or after MAX_CONSECUTIVE_FAILURES failed queries.
    """
    validate_inputs(images, labels)
    validate_minimum(0, eps=eps, steps=steps)
    validate_minimum(1, queries=queries)
    if len(images) == 0:
        return GuidedResult(images, labels, labels, labels.bool(), labels)
    search = _BoundarySearch(
        query_oracle, images, labels, targeted, get_norm(norm), eps, queries, is_randomized, progress
    )
    ascent, basis = EnsembleAscent(surrogates, get_norm(norm)), CosineBasis(images[0])
    target_mask, spectrum = build_target_mask(labels, num_classes, targeted), build_default_spectrum(images[0])
    # An attempt with surrogates costs many gradients, so only the random starts repeat until the queries are exhausted.
    attempts = ATTEMPTS * (1 if surrogates else queries)

    with freeze_models(*surrogates):
        for attempt, (surrogate_budget_ratio, start_radius_ratio) in enumerate(attempts if eps > 0 else ()):
            if len(indices := search.select_active_indices(torch.arange(len(images), device=images.device))) == 0:
                break
            clean_images, radius = images[indices], surrogate_budget_ratio * eps
            if surrogates:
                candidate_masks = ascent.rank_targets(clean_images, target_mask[indices], radius)
                gradients = [
                    ascent.maximize_log_odds(clean_images, mask, radius, math.ceil(steps / 3)).gradient
                    for mask in candidate_masks
                ]
                if attempt == 0:
                    spectrum = estimate_spectrum(basis, L2.compute_step(torch.cat(gradients)))
            else:
                gradients = [
                    basis.reconstruct_images(spectrum.sqrt() * torch.randn_like(clean_images))
                    for _ in range(RANDOM_DIRECTION_COUNT)
                ]
            correlation = PRIOR_CORRELATION if surrogates else RANDOM_PRIOR_CORRELATION
            scale = correlation * math.sqrt(images[0].numel())
            candidate_normals = [scale * L2.compute_step(gradient) for gradient in gradients]
            indices = search.find_boundary(indices, candidate_normals, start_radius_ratio * eps)
            search.follow_boundary(indices, NormalFilter(basis, spectrum, 1 - correlation**2), ascent, num_classes)
    return search.finalize_result()


class _BoundarySearch:
    """The state of all images. Each method queries in lockstep, with one query per active image in each batch."""

    def __init__(
        self,
        query_oracle: Callable[[Tensor], Tensor],
        images: Tensor,
        labels: Tensor,
        targeted: bool,
        norm: Norm,
        eps: float,
        max_queries: int,
        is_randomized: bool,
        progress: ProgressCallback | None,
    ) -> None:
        self.query_oracle, self.images, self.labels, self.targeted = query_oracle, images, labels, targeted
        self.norm, self.eps, self.max_queries, self.progress = norm, eps, max_queries, progress
        self.required_successes = RANDOMIZED_CONFIRMATIONS if is_randomized else 1
        self.is_quantized = is_8_bit(images)
        self.max_radius = 1 / norm.compute_pixel_scale(images.shape[1:])
        self.normals = torch.zeros_like(images)
        self.radii = images.new_zeros(len(images), 1, 1, 1)
        self.reached_classes = labels.clone()  # the prediction of the latest successful query
        self.rejection_count = 0
        self.is_solved = torch.zeros_like(labels).bool()
        query_counts, found_at = torch.zeros_like(labels), torch.zeros_like(labels)
        self.result = GuidedResult(
            images.clone(), query_counts, found_at, self.is_solved.clone(), torch.full_like(labels, NULL)
        )

    def select_active_indices(self, indices: Tensor) -> Tensor:
        return indices[self._is_active(indices)]

    def find_boundary(self, indices: Tensor, candidate_normals: list[Tensor], radius: float) -> Tensor:
        """Cycle through `candidate_normals` at a growing radius, and return the indices at which one succeeded."""
        is_started = torch.zeros_like(indices).bool()
        # An earlier attempt's estimate is a better result than an untested one.
        is_new = ~self.result.started[indices]
        self.normals[indices[is_new]] = candidate_normals[0][is_new]
        radius = min(radius, self.max_radius)
        for iteration in range(math.floor(math.log(self.max_radius / radius, START_RADIUS_GROWTH)) + 1):
            (batch_indices,) = torch.where(~is_started & self._is_active(indices))
            if len(batch_indices) == 0:
                break
            active_indices = indices[batch_indices]
            normals = candidate_normals[iteration % len(candidate_normals)][batch_indices]
            query_images = self.images[active_indices] + radius * self._compute_directions(active_indices, normals)
            is_success, _ = self._query_images(active_indices, self._round_queries(query_images))
            self.normals[active_indices[is_success]] = normals[is_success]
            self.radii[active_indices[is_success]] = radius
            is_started[batch_indices] = is_success
            radius *= START_RADIUS_GROWTH
        return indices[is_started]

    def follow_boundary(
        self, indices: Tensor, normal_filter: NormalFilter, ascent: EnsembleAscent, num_classes: int
    ) -> None:
        """Probe each boundary point until the attack succeeds, or reaches `max_queries` or MAX_CONSECUTIVE_FAILURES."""
        failure_counts = torch.zeros_like(self.labels)
        for iteration in range(self.max_queries):
            if iteration % TEST_INTERVAL == 0:
                is_near = self.radii[indices].flatten() < TEST_RADIUS_RATIO * self.eps
                self._query_examples_within_eps(indices[is_near], use_full_eps=iteration % (2 * TEST_INTERVAL) > 0)
            indices = self.select_active_indices(indices[failure_counts[indices] < MAX_CONSECUTIVE_FAILURES])
            if len(indices) == 0:
                break
            is_guidance_due = iteration % GUIDANCE_INTERVAL == 1 and iteration < 3 * GUIDANCE_TIME_CONSTANT
            if is_guidance_due and ascent.models and self._is_rejection_frequent():
                weight = GUIDANCE_WEIGHT * math.exp(-iteration / GUIDANCE_TIME_CONSTANT)
                self._add_surrogate_gradient(indices, ascent, num_classes, weight)
            probe, normals, radii = normal_filter.sample_probe(), self.normals[indices], self.radii[indices]
            directions = self._compute_directions(indices, normals)
            offset = PROBE_SCALE / self.max_radius * probe.direction
            # Canceling the probe's predicted effect keeps both labels equally likely, which maximizes their entropy.
            margins = _compute_inner_products(normals, directions).clamp_min(1e-12)
            predicted_effects = _compute_inner_products(normals, offset) / margins
            perturbations = directions.mul_(radii * (1 - predicted_effects)).addcmul_(radii, offset)
            is_success, _ = self._query_images(indices, self._round_queries(perturbations.add_(self.images[indices])))

            signs = is_success.view(-1, 1, 1, 1).to(radii.dtype) * 2 - 1
            self.normals[indices] = normals.addcmul_(signs, probe.gain)
            radius_step = RADIUS_STEP * (1 + 10 * math.exp(-iteration / 20))  # The first radius is imprecise.
            self.radii[indices] = (radii * (-radius_step * signs).exp()).clamp_max(self.max_radius)
            failure_counts[indices] = (failure_counts[indices] + 1) * ~is_success

    def finalize_result(self) -> GuidedResult:
        """Set each unsolved example to its last direction at `eps`, which a randomized defense may misclassify."""
        (indices,) = torch.where(~self.is_solved)
        self.result.adversarial[indices] = self._build_examples(indices, self.eps)
        self.result.found_at[indices] = self.result.queries[indices]
        return self.result

    def _add_surrogate_gradient(self, indices: Tensor, ascent: EnsembleAscent, num_classes: int, weight: float) -> None:
        """The boundary is curved, so the gradient at the current point differs from that at the start."""
        directions = self._compute_directions(indices, self.normals[indices])
        points = (self.images[indices] + self.radii[indices] * directions).clamp_(0, 1)
        target_mask = build_target_mask(self.reached_classes[indices], num_classes, targeted=True)
        gradient = ascent.compute_gradient(points, target_mask, self.eps)
        self.normals[indices] += weight * math.sqrt(points[0].numel()) * L2.compute_step(gradient)

    def _query_examples_within_eps(self, indices: Tensor, use_full_eps: bool) -> None:
        """Query the current examples, and repeat each success until it is confirmed.

        A detector may reject an example at `eps` and accept it at the boundary radius, so both are tested.
        """
        indices = self.select_active_indices(indices)
        examples = self._build_examples(indices, self.eps if use_full_eps else self.radii[indices].clamp_max(self.eps))
        found_at, predictions = self.result.queries[indices] + 1, torch.empty_like(indices)
        for _ in range(self.required_successes):
            has_budget = self._is_active(indices)
            indices, examples, found_at = indices[has_budget], examples[has_budget], found_at[has_budget]
            is_success, predictions = self._query_images(indices, examples)
            indices, examples, found_at, predictions = (
                tensor[is_success] for tensor in (indices, examples, found_at, predictions)
            )
        self.is_solved[indices] = True
        self.result.adversarial[indices], self.result.found_at[indices] = examples, found_at
        self.result.first_predictions[indices] = predictions

    def _build_examples(self, indices: Tensor, radii: Tensor | float) -> Tensor:
        clean_images = self.images[indices]
        examples = (clean_images + radii * self._compute_directions(indices, self.normals[indices])).clamp_(0, 1)
        return quantize_within_eps(examples, clean_images, self.eps, self.norm) if self.is_quantized else examples

    def _compute_directions(self, indices: Tensor, normals: Tensor) -> Tensor:
        return self.norm.compute_step(mask_saturated_pixels(normals, self.images[indices]))

    def _round_queries(self, images: Tensor) -> Tensor:
        return quantize_images(images, sample_dither_thresholds(images[0])) if self.is_quantized else images.clamp(0, 1)

    def _query_images(self, indices: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the success mask and the predictions."""
        predictions = self.query_oracle(images) if len(indices) else indices
        is_success = is_attack_success(predictions, self.labels[indices], self.targeted)
        self.reached_classes[indices[is_success]] = predictions[is_success]
        self.rejection_count += int((predictions < 0).sum())
        self.result.queries[indices] += 1
        self.result.started[indices] |= is_success
        if self.progress:
            self.progress(len(indices) / self.max_queries)
        return is_success, predictions

    def _is_rejection_frequent(self) -> bool:
        """A defense that votes has corners in its boundary, where the surrogates' current gradient adds information.

        On a flat boundary it would only pull the estimate back to the surrogates' error.
        """
        return self.rejection_count > MIN_GUIDED_REJECTION_RATE * int(self.result.queries.sum())

    def _is_active(self, indices: Tensor) -> Tensor:
        return ~self.is_solved[indices] & (self.result.queries[indices] < self.max_queries)


def _compute_inner_products(first_vectors: Tensor, second_vectors: Tensor) -> Tensor:
    return (first_vectors * second_vectors).sum((1, 2, 3), keepdim=True)
