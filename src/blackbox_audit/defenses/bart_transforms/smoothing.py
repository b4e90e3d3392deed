"""Gaussian blur, total variation and non-local means. Parameters are (N, C), except `joint_channels` (N,)."""

import math

import torch
from kornia.filters import gaussian_blur2d
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.batching import (
    apply_jointly_or_per_channel,
    apply_per_channel,
    apply_per_key,
    broadcast_to_pixels,
)
from blackbox_audit.defenses.bart_transforms.wavelets import estimate_noise

CHAMBOLLE_MAX_ITERATIONS = 200
CHAMBOLLE_TOLERANCE = 2e-4
PATCH_DISTANCE_CUTOFF = 5


def apply_gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    kernel_size = 2 * int(4 * sigma.max() + 0.5) + 1

    def blur_planes(planes: Tensor, sigma: Tensor) -> Tensor:
        return gaussian_blur2d(planes, kernel_size, sigma[:, None].expand(-1, 2), border_type="replicate")

    return apply_per_channel(blur_planes, images, sigma)


def denoise_total_variation(images: Tensor, joint_channels: Tensor, weight: Tensor) -> Tensor:
    """Apply Chambolle's (2004) projection per channel, or over all three axes where `joint_channels` is set."""
    return apply_jointly_or_per_channel(_run_chambolle, joint_channels, images, weight)


def denoise_non_local_means(
    images: Tensor, joint_channels: Tensor, patch_size: Tensor, search_radius: Tensor, strength: Tensor
) -> Tensor:
    """Average the pixels within `search_radius`, weighted by patch similarity (Buades, Coll and Morel 2005).

    The filter parameter h is `strength` times the estimated noise standard deviation.
    """

    def denoise_images(images: Tensor, patch_size: Tensor, search_radius: Tensor, strength: Tensor) -> Tensor:
        bandwidth = strength * estimate_noise(images).mean(1)
        denoised_images = apply_per_key(
            _average_similar_patches, patch_size, images, search_radius, bandwidth.nan_to_num(1)
        )
        return images.where(broadcast_to_pixels(bandwidth.isnan()), denoised_images)

    return apply_jointly_or_per_channel(denoise_images, joint_channels, images, patch_size, search_radius, strength)


def _run_chambolle(images: Tensor, weight: Tensor) -> Tensor:
    axes = [axis for axis in (1, 2, 3) if images.shape[axis] > 1]
    step = 1 / (2 * len(axes))
    # Images are flattened, so that a shift along an axis is one contiguous slice.
    strides = [images.shape[axis + 1 :].numel() for axis in axes]
    scale = (weight / step)[:, None]  # After division by `scale`, every image has the weight `step`.
    noisy_images = images.flatten(1) / scale
    result = torch.empty_like(noisy_images)
    active_indices = torch.arange(len(images), device=images.device)
    dual_variable = noisy_images.new_zeros(len(axes), *noisy_images.shape)
    buffers = noisy_images.new_empty(3, *noisy_images.shape)
    previous_energy = torch.full_like(weight, torch.inf)
    is_pending = torch.ones_like(weight, dtype=torch.bool)
    for iteration in range(CHAMBOLLE_MAX_ITERATIONS):
        divergence, gradient, gradient_norm = buffers[:, : len(active_indices)]
        torch.add(dual_variable[0], dual_variable[1], out=divergence)
        for dual_component in dual_variable[2:]:
            divergence += dual_component
        for dual_component, stride in zip(dual_variable, strides, strict=True):
            divergence[:, stride:].sub_(dual_component[:, :-stride])
        energy = torch.linalg.vector_norm(divergence, dim=1).square()
        denoised_images = torch.sub(noisy_images, divergence, out=divergence)
        gradient_norm.zero_()
        for dual_component, axis, stride in zip(dual_variable, axes, strides, strict=True):
            torch.sub(denoised_images[:, stride:], denoised_images[:, :-stride], out=gradient[:, :-stride])
            gradient.view(-1, *images.shape[1:]).select(axis, -1).zero_()  # The last pixel has no successor.
            dual_component.sub_(gradient, alpha=step)
            gradient_norm.addcmul_(gradient, gradient)
        energy += step * gradient_norm.sqrt_().sum(1)
        dual_variable /= gradient_norm.add_(1)

        if iteration == 0:
            tolerance = CHAMBOLLE_TOLERANCE * energy
        remains_pending = (
            is_pending & ((energy - previous_energy).abs() > tolerance) & (iteration < CHAMBOLLE_MAX_ITERATIONS - 1)
        )
        converged_indices = (is_pending & ~remains_pending).nonzero()[:, 0]
        result[active_indices[converged_indices]] = denoised_images.index_select(0, converged_indices)
        previous_energy, is_pending, pending_indices = energy, remains_pending, remains_pending.nonzero()[:, 0]
        if len(pending_indices) == 0:
            break
        # Compaction copies the state, so it runs only after 20% of the active images have converged.
        if len(pending_indices) < 0.8 * len(active_indices):
            dual_variable = dual_variable.index_select(1, pending_indices)
            active_indices, noisy_images, previous_energy, tolerance, is_pending = (
                state.index_select(0, pending_indices)
                for state in (active_indices, noisy_images, previous_energy, tolerance, is_pending)
            )
    return (result * scale).view(images.shape)


def _average_similar_patches(patch_size: int, images: Tensor, search_radius: Tensor, bandwidth: Tensor) -> Tensor:
    _, channels, height, width = images.shape
    search_radius, order = search_radius.sort(descending=True)
    max_radius, patch_radius = int(search_radius[0]), patch_size // 2
    plane_counts = [int((search_radius >= distance).sum()) for distance in range(max_radius + 1)]
    # After division by `scale`, the summed squared differences of two patches are -log2 of their weight.
    scale = broadcast_to_pixels(bandwidth[order]) * patch_size * math.sqrt(channels * math.log(2))
    weighted_sum = images[order] / scale
    total_weight = torch.ones_like(weighted_sum[:, :1])
    margin = max_radius + patch_radius
    padded_sum = F.pad(weighted_sum, (margin,) * 4, mode="reflect")

    # Patch distance is symmetric, so each weight applies to an offset and to its negation.
    for column_offset in range(max_radius + 1):
        # Two views, `column_offset` columns apart, flattened so that a row offset is one contiguous slice.
        plane_count, row_stride = plane_counts[column_offset], width + column_offset + patch_size - 2
        left, right = (
            padded_sum[:plane_count].narrow(3, max_radius + 1 - shift, row_stride).flatten(2)
            for shift in (column_offset, 0)
        )
        first_index, length = margin * row_stride + patch_radius - 1, (height - 1) * row_stride + width
        sums, weight_sums = left.new_zeros(plane_count, channels, length), left.new_zeros(plane_count, 1, length)
        for row_offset in range(-max_radius if column_offset else 1, max_radius + 1):
            active_count, offset = plane_counts[max(abs(row_offset), column_offset)], row_offset * row_stride
            pixels, neighbor_pixels = left[:active_count], right[:active_count]
            # Start indices in `left` of the pairs whose left pixel, or whose right pixel, is inside the image.
            left_start, right_start = first_index + column_offset, first_index - offset
            start, span = min(left_start, right_start), abs(left_start - right_start) + length
            weights = _compute_patch_weights(pixels, neighbor_pixels, start, span, offset, patch_radius, row_stride)
            for weight, neighbors in (
                (weights.narrow(2, left_start - start, length), neighbor_pixels.narrow(2, left_start + offset, length)),
                (weights.narrow(2, right_start - start, length), pixels.narrow(2, right_start, length)),
            ):
                sums[:active_count].addcmul_(weight, neighbors)
                weight_sums[:active_count].add_(weight)
        weighted_sum[:plane_count].add_(sums.unfold(2, width, row_stride))
        total_weight[:plane_count].add_(weight_sums.unfold(2, width, row_stride))
    return (weighted_sum / total_weight * scale)[order.argsort()]


def _compute_patch_weights(
    pixels: Tensor, neighbor_pixels: Tensor, start: int, span: int, offset: int, patch_radius: int, row_stride: int
) -> Tensor:
    """Return the weights between the patches of `span` pixels from `start` and those `offset` further on."""
    # As in scikit-image, a patch excludes its top row and left column.
    leading_count, trailing_count = (patch_radius - 1) * (row_stride + 1), patch_radius * (row_stride + 1)
    start, span = start - leading_count, leading_count + span + trailing_count
    differences = pixels.narrow(2, start, span) - neighbor_pixels.narrow(2, start + offset, span)
    # The negated squared difference overwrites the first channel, to reduce cache usage.
    negative_distance, *other_channels = differences.split(1, dim=1)
    torch.addcmul(
        negative_distance.new_zeros(()), negative_distance, negative_distance, value=-1, out=negative_distance
    )
    for difference in other_channels:
        negative_distance.addcmul_(difference, difference, value=-1)
    negative_distance = _sum_windows(_sum_windows(negative_distance, patch_radius, row_stride), patch_radius, 1)
    # 2**-60 replaces zero, because `exp2` is slow on results that underflow.
    return F.threshold(negative_distance, -PATCH_DISTANCE_CUTOFF / math.log(2), -60, inplace=True).exp2_()


def _sum_windows(values: Tensor, pair_count: int, stride: int) -> Tensor:
    """Sum windows of 2 * `pair_count` values, `stride` apart on the last axis. Requires `pair_count` >= 2."""
    pair_sums = values[:, :, stride:] + values[:, :, :-stride]
    length = pair_sums.shape[2] - 2 * (pair_count - 1) * stride
    sums = pair_sums[:, :, :length] + pair_sums.narrow(2, 2 * stride, length)
    for pair_index in range(2, pair_count):
        sums += pair_sums.narrow(2, 2 * pair_index * stride, length)
    return sums
