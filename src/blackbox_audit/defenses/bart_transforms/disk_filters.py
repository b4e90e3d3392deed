"""Median, mean and bilateral filters with a disk footprint, on 8-bit levels. Parameters have shape (N, C).

Pixels outside the image are excluded. Narrow integer dtypes are several times faster than float32.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

Region = tuple[slice, slice]


def apply_median_filter(images: Tensor, radii: Tensor) -> Tensor:
    """An even pixel count gives the upper median. The uint8 counts do not overflow for `radii` up to 9."""
    neighborhoods, zero_neighborhoods = (
        _DiskNeighborhoods(values, radii, torch.uint8) for values in (images, torch.zeros_like(images))
    )
    half_counts = _count_neighbors_below(zero_neighborhoods.levels + 1, zero_neighborhoods.iterate_neighbors()) >> 1
    neighbors = list(neighborhoods.iterate_neighbors())
    median = torch.zeros_like(neighborhoods.levels)
    # The median is the highest level with at most half of the disk below it. Search for it bit by bit.
    for bit in (128, 64, 32, 16, 8, 4, 2, 1):
        median.add_(_count_neighbors_below(median + bit, neighbors).le_(half_counts), alpha=bit)
    return neighborhoods.restore_images(median)


def apply_mean_filter(images: Tensor, radii: Tensor) -> Tensor:
    """The mean is rounded down. The int16 sums do not overflow for `radii` up to 6."""
    full_range = torch.full_like(radii, 256)
    return apply_bilateral_filter(images, radii, full_range, full_range)


def apply_bilateral_filter(images: Tensor, radii: Tensor, lower_range: Tensor, upper_range: Tensor) -> Tensor:
    """Average the levels in (center - `lower_range`, center + `upper_range`), and round down.

    The int16 sums require disk area * range < 2**15, which holds for a radius and ranges of up to 20.
    """
    neighborhoods = _DiskNeighborhoods(images, radii, torch.int16)
    # One comparison tests both bounds: the lowest level maps to the int16 minimum, so lower levels wrap around.
    int16_min = torch.iinfo(torch.int16).min
    shift = neighborhoods.flatten_and_sort(lower_range - 1) - neighborhoods.levels + int16_min
    limit = neighborhoods.flatten_and_sort(lower_range + upper_range - 1) + int16_min
    neighbor_counts, level_sums, buffer = (torch.zeros_like(neighborhoods.levels) for _ in range(3))
    for region, neighbors in neighborhoods.iterate_neighbors():
        is_in_range = torch.add(neighbors, shift[region], out=buffer[region]).lt_(limit[region[0]])
        neighbor_counts[region].add_(is_in_range)
        level_sums[region].addcmul_(is_in_range, neighbors)
    # `level_sums` may have overflowed. Subtracting the center's level cancels the overflow.
    return neighborhoods.restore_images(
        neighborhoods.levels + ((level_sums - neighbor_counts * neighborhoods.levels) / neighbor_counts).floor_()
    )


class _DiskNeighborhoods:
    """Stores each channel as one row of levels, by descending radius, so that an offset applies to a prefix."""

    def __init__(self, images: Tensor, radii: Tensor, dtype: torch.dtype) -> None:
        self.images, self.dtype = images, dtype
        self.radii, self.order = radii.flatten().sort(descending=True)
        self.levels = self.flatten_and_sort((images * 255).round_())

    def flatten_and_sort(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.order), -1).to(self.dtype).index_select(0, self.order)

    def restore_images(self, levels: Tensor) -> Tensor:
        return levels.index_select(0, self.order.argsort()).to(self.images.dtype).view(self.images.shape) / 255

    def iterate_neighbors(self) -> Iterator[tuple[Region, Tensor]]:
        """Yield, per offset in the footprint, a region of `levels` and the levels at that offset from it."""
        height, width = self.images.shape[2:]
        max_radius = int(self.radii[0])
        plane_counts = [int((self.radii >= distance).sum()) for distance in range(max_radius + 1)]
        padding_level = min(torch.iinfo(self.dtype).max, 1024)  # Above the range of every filter.
        padded_levels = F.pad(self.levels.view(-1, height, width), (max_radius, max_radius), value=padding_level)
        for column_offset in range(-max_radius, max_radius + 1):
            shifted_levels = (
                padded_levels[: plane_counts[abs(column_offset)]]
                .narrow(2, max_radius + column_offset, width)
                .flatten(1)
            )
            max_row_offset = min(math.isqrt(max_radius**2 - column_offset**2), height - 1)
            for row_offset in range(-max_row_offset, max_row_offset + 1):
                plane_slice = slice(plane_counts[math.ceil(math.sqrt(row_offset**2 + column_offset**2))])
                start, stop = max(-row_offset, 0) * width, (height - max(row_offset, 0)) * width
                yield (
                    (plane_slice, slice(start, stop)),
                    shifted_levels[plane_slice, start + row_offset * width : stop + row_offset * width],
                )


def _count_neighbors_below(limit: Tensor, neighbors: Iterable[tuple[Region, Tensor]]) -> Tensor:
    count, is_below = torch.zeros_like(limit), torch.empty_like(limit)
    for region, levels in neighbors:
        count[region].add_(torch.lt(levels, limit[region], out=is_below[region]))
    return count
