"""Contrast enhancement transforms. A constant image is returned unchanged."""

import torch
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.batching import (
    apply_jointly_or_per_channel,
    apply_per_key,
    broadcast_to_pixels,
)

CLAHE_BIN_COUNT = 256


def equalize_histogram(images: Tensor, bin_count: Tensor) -> Tensor:
    """Equalize the histogram of each channel, with `bin_count` (N,) bins over the channel's range."""
    low, high = _compute_range(images)
    last_bin = broadcast_to_pixels(bin_count - 1).to(images.dtype)
    bin_position = _rescale_range(images, low, high) * (last_bin + 1)
    histogram = _compute_histogram(bin_position.minimum(last_bin).long().flatten(2), int(bin_count.max()) + 1)
    cumulative_fractions = histogram.cumsum(2).to(images.dtype) / images[0, 0].numel()
    centered_position = (bin_position - 0.5).clamp_(min=0).flatten(2)
    lower_bin = centered_position.long()
    equalized_values = cumulative_fractions.gather(2, lower_bin).lerp_(
        cumulative_fractions[:, :, 1:].gather(2, lower_bin), centered_position.frac()
    )
    return _restore_constant_planes(equalized_values.view(images.shape), images, low, high)


def equalize_adaptive_histogram(images: Tensor, value_only: Tensor, tile_sizes: Tensor, clip_limit: Tensor) -> Tensor:
    """Apply CLAHE (Zuiderveld 1994) to each channel, or to HSV's V with the first channel's parameters.

    `tile_sizes` (N, C, 2) contains heights and widths. `clip_limit` (N, C) bounds a bin, as a fraction of tile area.
    """

    def equalize_value_channel(images: Tensor, tile_sizes: Tensor, clip_limit: Tensor) -> Tensor:
        value = images.amax(1, keepdim=True)
        equalized_values = _apply_clahe(value, tile_sizes, clip_limit)
        if images.shape[1] == 1:
            return equalized_values
        # With hue and saturation fixed, RGB is proportional to V.
        return (images / value).nan_to_num_(nan=1) * equalized_values

    return apply_jointly_or_per_channel(equalize_value_channel, value_only, images, tile_sizes, clip_limit)


def stretch_percentiles(images: Tensor, joint_channels: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map the percentiles `low` and `high` (N, C) to 0 and 1, over all channels where `joint_channels` is set."""

    def stretch_range(images: Tensor, low: Tensor, high: Tensor) -> Tensor:
        values = images.flatten(1)
        return _rescale_range(
            images, _compute_low_percentile(values, low), -_compute_low_percentile(-values, 100 - high)
        ).clamp_(0, 1)

    return apply_jointly_or_per_channel(stretch_range, joint_channels, images, low, high)


def _apply_clahe(planes: Tensor, tile_sizes: Tensor, clip_limit: Tensor) -> Tensor:
    low, high = _compute_range(planes)
    bin_indices = (_rescale_range(planes, low, high) * CLAHE_BIN_COUNT).floor_().clamp_(max=CLAHE_BIN_COUNT - 1)
    sizes, size_index = tile_sizes.cpu().unique(dim=0, return_inverse=True)
    equalized_values = apply_per_key(
        lambda index, bin_indices, clip_limit: _equalize_tiles(bin_indices, clip_limit, *sizes[index].tolist()),
        size_index.to(planes.device),
        bin_indices,
        clip_limit,
    )
    return _restore_constant_planes(
        _rescale_range(equalized_values, *_compute_range(equalized_values)), planes, low, high
    )


def _equalize_tiles(bin_indices: Tensor, clip_limit: Tensor, tile_height: int, tile_width: int) -> Tensor:
    batch_size, _, height, width = bin_indices.shape
    area = tile_height * tile_width
    padded_bins = F.pad(bin_indices, (0, -width % tile_width, 0, -height % tile_height), mode="reflect")[:, 0].long()
    tile_bins = padded_bins.unfold(1, tile_height, tile_height).unfold(2, tile_width, tile_width).flatten(3)
    histograms = _compute_histogram(tile_bins, CLAHE_BIN_COUNT)
    cumulative_histograms = (
        histograms.clamp_(max=broadcast_to_pixels(clip_limit * area).int().clamp(min=1))
        .cumsum_(3)
        .to(bin_indices.dtype)
    )
    uniform_cdf = (
        torch.arange(1, CLAHE_BIN_COUNT + 1, device=bin_indices.device, dtype=bin_indices.dtype) / CLAHE_BIN_COUNT
    )
    lookup_tables = cumulative_histograms.addcmul_(area - cumulative_histograms[..., -1:], uniform_cdf).view(
        batch_size, -1
    )

    top_tiles, bottom_tiles, row_weights = _find_nearest_tiles(height, tile_height, bin_indices)
    left_tiles, right_tiles, column_weights = _find_nearest_tiles(width, tile_width, bin_indices)
    pixel_bins = padded_bins[:, :height, :width].flatten(1)

    def gather_table_values(tile_row: Tensor, tile_column: Tensor) -> Tensor:
        tile_index = tile_row[:, None] * tile_bins.shape[2] + tile_column
        return lookup_tables.gather(1, pixel_bins + tile_index.flatten() * CLAHE_BIN_COUNT).view(bin_indices.shape)

    upper_values, lower_values = (
        gather_table_values(row, left_tiles).lerp_(gather_table_values(row, right_tiles), column_weights)
        for row in (top_tiles, bottom_tiles)
    )
    return upper_values.lerp_(lower_values, row_weights[:, None]) / area


def _find_nearest_tiles(length: int, tile_size: int, reference: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return, per pixel of an axis, the indices of the two nearest tiles and the weight of the second."""
    center_offset = (tile_size + 1) // 2  # As in scikit-image: one pixel after the middle of an odd-sized tile.
    pixel_indices = torch.arange(length, device=reference.device, dtype=reference.dtype)
    tile_position = (pixel_indices - center_offset).clamp(min=0) / tile_size
    first_tiles = tile_position.long()
    return first_tiles, (first_tiles + 1).clamp(max=(length - 1) // tile_size), tile_position.frac()


def _compute_histogram(bin_indices: Tensor, size: int) -> Tensor:
    bin_counts = bin_indices.new_zeros((*bin_indices.shape[:-1], size), dtype=torch.int32)
    return bin_counts.scatter_add_(-1, bin_indices, bin_counts.new_ones(()).expand(bin_indices.shape))


def _compute_low_percentile(values: Tensor, percent: Tensor) -> Tensor:
    """Return one interpolated percentile per row. `topk` on the tail is much faster than `torch.quantile`."""
    rank = percent[:, None] / 100 * (values.shape[1] - 1)
    smallest_values = values.topk(int(rank.max()) + 2, largest=False).values
    return broadcast_to_pixels(
        smallest_values.gather(1, rank.long()).lerp(smallest_values.gather(1, rank.long() + 1), rank.frac())
    )


def _compute_range(images: Tensor) -> tuple[Tensor, Tensor]:
    return images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)


def _has_range(low: Tensor, high: Tensor) -> Tensor:
    # Earlier transforms leave rounding error in a constant image, which must not be amplified.
    return high - low > 1e-5


def _rescale_range(images: Tensor, low: Tensor, high: Tensor) -> Tensor:
    has_range = _has_range(low, high)
    return (images - low.where(has_range, 0)).div_((high - low).where(has_range, 1))


def _restore_constant_planes(result: Tensor, images: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return images.lerp(result, _has_range(low, high).to(images.dtype))
