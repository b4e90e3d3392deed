"""RayS: Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial Attack" (KDD 2020)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blackbox_audit.attacks.quantization import is_8_bit, quantize_images, sample_dither_thresholds
from blackbox_audit.attacks.targets import is_attack_success
from blackbox_audit.attacks.validation import validate_inputs, validate_minimum
from blackbox_audit.constants import MAX_LEVEL, NULL
from blackbox_audit.torch_utils.runner import ProgressCallback

_BISECTION_TOLERANCE = 1e-3  # Euclidean length along the ray


class RaysResult(NamedTuple):
    adversarial: Tensor
    queries: Tensor  # query count per image
    started: Tensor  # whether any query was misclassified, at any radius
    first_predictions: Tensor  # the prediction for `adversarial` if it was queried, else NULL


@torch.no_grad()
def run_rays_attack(
    query_oracle: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    eps: float,
    queries: int = 1000,
    *,
    progress: ProgressCallback | None = None,
) -> RaysResult:
    """Search for the sign vector along which the decision boundary is nearest in L-infinity distance. Untargeted.

    `query_oracle` returns a label per image, negative for a rejection, which is not a success. Each iteration flips one
    block of the best direction's signs, with decreasing block sizes. One query at the best radius tests the new ray; if
    it succeeds, bisection finds its radius. An image stops at a radius within `eps` or after `queries` queries, and its
    best ray is projected to `eps`. Images advance independently, with one query per active image in each batch.

    Queries on 8-bit images are rounded with a fixed threshold for each pixel. The fraction of pixels at the higher
    level then varies continuously with the radius, whereas rounding to the nearest would stall the bisection.
    """
    validate_inputs(images, labels)
    validate_minimum(0, eps=eps, queries=queries)
    clean_pixels = images.flatten(1)
    image_count, element_count = clean_pixels.shape
    block_ranges = _compute_block_ranges(element_count).to(images.device)
    element_indices = torch.arange(element_count, device=images.device)
    radius_tolerance = _BISECTION_TOLERANCE / math.sqrt(element_count)

    thresholds = sample_dither_thresholds(clean_pixels[0]) if is_8_bit(images) else None
    if thresholds is not None:
        eps = math.floor(eps * MAX_LEVEL + 1e-4) / MAX_LEVEL

    def convert_to_images(points: Tensor) -> Tensor:
        points = points.clamp(0, 1) if thresholds is None else quantize_images(points, thresholds)
        return points.view(-1, *images.shape[1:])

    direction, best_predictions = torch.ones_like(clean_pixels), torch.full_like(labels, NULL)
    radius, radius_lower_bound = clean_pixels.new_ones(image_count), clean_pixels.new_zeros(image_count)
    started = torch.zeros(image_count, dtype=torch.bool, device=images.device)
    is_bisecting = torch.zeros_like(started)
    iteration = torch.zeros(image_count, dtype=torch.long, device=images.device)
    query_counts = torch.zeros_like(iteration)

    for _ in range(queries):
        (indices,) = torch.where(~started | (radius > eps))
        if len(indices) == 0:
            break
        block_start, block_end = block_ranges[iteration[indices] % len(block_ranges)].T[:, :, None]
        flip_mask = (block_start <= element_indices) & (element_indices < block_end) & ~is_bisecting[indices, None]
        ray = torch.where(flip_mask, -direction[indices], direction[indices])
        distance = torch.where(
            is_bisecting[indices], (radius_lower_bound[indices] + radius[indices]) / 2, radius[indices]
        )

        predictions = query_oracle(convert_to_images(clean_pixels[indices] + distance[:, None] * ray))
        is_adversarial = is_attack_success(predictions, labels[indices], targeted=False)
        improved_indices = indices[is_adversarial]
        best_predictions[improved_indices] = predictions[is_adversarial]

        query_counts[indices] += 1
        iteration[indices] += ~is_bisecting[indices]
        started[indices] |= is_adversarial
        direction[improved_indices], radius[improved_indices] = ray[is_adversarial], distance[is_adversarial]
        radius_lower_bound[indices] = torch.where(
            is_bisecting[indices], torch.where(is_adversarial, radius_lower_bound[indices], distance), 0
        )
        is_unconverged = radius[indices] - radius_lower_bound[indices] > radius_tolerance
        is_bisecting[indices] = (is_bisecting[indices] | is_adversarial) & is_unconverged
        if progress:
            progress(image_count / queries)

    adversarial_images = convert_to_images(clean_pixels + radius.clamp_max(eps)[:, None] * direction)
    return RaysResult(adversarial_images, query_counts, started, best_predictions.masked_fill(radius > eps, NULL))


def _compute_block_ranges(size: int) -> Tensor:
    """Return the (start, end) of each block to flip: the whole vector, its halves, and so on to single elements."""
    lengths = [math.ceil(size / 2**level) for level in range(math.ceil(math.log2(size)) + 1)]
    return torch.tensor([(start, start + length) for length in lengths for start in range(0, size, length)])
