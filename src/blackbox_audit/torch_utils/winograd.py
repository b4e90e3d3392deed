"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), after Lavin and Gray (2016).

A 6x6 tile d of the input and a filter g give a 4x4 tile of the output as  A' [(G g G') * (B' d B)] A.  The two outer
transforms are weighted sums of pixels, computed with `embedding_bag`, and the elementwise product in the middle,
summed over channels, is a matrix product for each of a tile's 36 points. Every stage is linear, so the
input gradient is the same three stages transposed and in reverse order.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

# Interpolating at 0, +-3/4, +-3/2 and infinity has less rounding error than the usual +-1, +-2.
_NODES = torch.tensor([0, 0.75, -0.75, 1.5, -1.5], dtype=torch.float64, device="cpu")
_POINT_COUNT = 36
# The tiles of a chunk stay in the CPU's cache across the three stages, and its filters are still read rarely.
_CHUNK_TILES_PER_THREAD = 256


def _build_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that maps a polynomial's coefficients to its values at the six nodes."""
    matrix = _NODES.new_zeros(6, coefficient_count)
    matrix[:5] = _NODES[:, None] ** torch.arange(coefficient_count, device="cpu")
    matrix[5, -1] = 1
    return matrix


_A, _G = _build_evaluation_matrix(4), _build_evaluation_matrix(3)
_FILTER_TO_POINTS = torch.kron(_G, _G).float()
_B = _build_evaluation_matrix(6).inverse().round(decimals=14)


class WinogradKernel:
    """A float32 convolution on the CPU with constant 3x3 filters and stride 1, for one size of image."""

    def __init__(
        self, weight: Tensor, height: int, width: int, padding: tuple[int, int], thread_count: int = 1
    ) -> None:
        self.chunk_tile_count = thread_count * _CHUNK_TILES_PER_THREAD
        self.filters = (_FILTER_TO_POINTS @ weight.detach().reshape(-1, 9).T).view(_POINT_COUNT, *weight.shape[:2])
        self.input_tiling = _build_tiling(height, width, padding, is_input=True)
        self.output_tiling = _build_tiling(height, width, padding, is_input=False)

    def forward(self, images: Tensor, bias: Tensor | None, saved_tiles: list[Tensor] | None = None) -> Tensor:
        """`saved_tiles` receives the input's tiles, from which `backward` computes the gradient of the filters."""
        output = self.output_tiling.allocate_images(len(images), self.filters.shape[1])
        for image_chunk, output_chunk in self._split_into_chunks(images, output):
            tiles = self.input_tiling.to_tiles(image_chunk)
            if saved_tiles is not None:
                saved_tiles.append(tiles)
            products = _multiply_tiles(tiles, self.filters.mT)
            torch.add(
                self.output_tiling.to_images(products), 0 if bias is None else bias[:, None, None], out=output_chunk
            )
        return output

    def backward(self, gradient: Tensor, saved_tiles: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor | None]:
        """Return the gradient of the images, and that of the filters if `saved_tiles` is not empty."""
        in_channels = self.filters.shape[2]
        input_gradient = self.input_tiling.allocate_images(len(gradient), in_channels)
        point_gradient = torch.zeros_like(self.filters) if saved_tiles else None
        for index, (gradient_chunk, input_chunk) in enumerate(self._split_into_chunks(gradient, input_gradient)):
            tiles = self.output_tiling.to_tiles(gradient_chunk)
            if point_gradient is not None:
                point_gradient.baddbmm_(tiles.permute(1, 2, 0), saved_tiles[index].transpose(0, 1))
            products = _multiply_tiles(tiles, self.filters)
            input_chunk.copy_(self.input_tiling.to_images(products))
        if point_gradient is None:
            return input_gradient, None
        return input_gradient, (_FILTER_TO_POINTS.T @ point_gradient.flatten(1)).T.reshape(-1, in_channels, 3, 3)

    def _split_into_chunks(self, source: Tensor, destination: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        chunk_count = math.ceil(len(source) * self.input_tiling.tile_count / self.chunk_tile_count)
        return zip(source.chunk(chunk_count), destination.chunk(chunk_count), strict=True)


class TrainableConvolution(torch.autograd.Function):
    """Winograd convolution with a weight gradient, which is the product of input and gradient tiles."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        context.kernel = WinogradKernel(weight, images.shape[2], images.shape[3], padding, torch.get_num_threads())
        tiles: list[Tensor] = []
        output = context.kernel.forward(images, bias, tiles)
        context.save_for_backward(*tiles)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        bias_gradient = gradient.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        input_gradient, weight_gradient = context.kernel.backward(gradient, context.saved_tensors)
        return input_gradient, weight_gradient, bias_gradient, None


def _multiply_tiles(tiles: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each point of `tiles` by its matrix in `matrices` (points, input channels, output channels)."""
    products = tiles.new_empty(len(tiles), _POINT_COUNT, matrices.shape[2])
    torch.bmm(tiles.transpose(0, 1), matrices, out=products.transpose(0, 1))
    return products


class _Tiling:
    """A sparse linear map from images to tiles (tiles of all images, 36 points, channels), and its transpose.

    `vertical` and `horizontal` contain the weight of each (tile, point, pixel) along one axis.
    """

    def __init__(self, vertical: Tensor, horizontal: Tensor) -> None:
        self.size = vertical.shape[2], horizontal.shape[2]
        self.tile_count = len(vertical) * len(horizontal)
        pixel_count, point_count = math.prod(self.size), self.tile_count * _POINT_COUNT
        tile_y, point_y, y = vertical.nonzero()[:, None].unbind(-1)
        tile_x, point_x, x = horizontal.nonzero().unbind(-1)
        point = ((tile_y * len(horizontal) + tile_x) * _POINT_COUNT + point_y * 6 + point_x).flatten()
        pixel = (y * horizontal.shape[2] + x).flatten()
        weight = (vertical[tile_y, point_y, y] * horizontal[tile_x, point_x, x]).flatten().float()
        self.from_pixels = _SparseMatrix(point, pixel, weight, (point_count, pixel_count))
        self.from_points = _SparseMatrix(pixel, point, weight, (pixel_count, point_count))

    def allocate_images(self, image_count: int, channels: int) -> Tensor:
        shape = image_count, channels, *self.size
        return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)

    def to_tiles(self, images: Tensor) -> Tensor:
        return self.from_pixels.multiply_features(images.permute(0, 2, 3, 1)).view(-1, _POINT_COUNT, images.shape[1])

    def to_images(self, tiles: Tensor) -> Tensor:
        return self.from_points.multiply_features(tiles).view(-1, *self.size, tiles.shape[2]).permute(0, 3, 1, 2)


class _SparseMatrix:
    """A matrix that acts on each image of a batch, identically for every channel."""

    def __init__(self, row: Tensor, column: Tensor, weight: Tensor, shape: tuple[int, int]) -> None:
        row, order = row.sort(stable=True)
        starts = torch.searchsorted(row, torch.arange(shape[0]))
        self.column_count = shape[1]
        # The table is cached for the largest batch so far, because C&W and EAD shrink their batch as they run.
        self.table = column[order].int()[None], starts.int()[None], weight[order][None]

    def multiply_features(self, features: Tensor) -> Tensor:
        """The last dimension of `features` is the channel."""
        vectors = features.detach().contiguous().flatten(0, -2)
        batch_size, table = len(vectors) // self.column_count, self.table
        if len(table[0]) < batch_size:
            image_index = torch.arange(batch_size, dtype=torch.int32)[:, None]
            columns, starts, weights = (tensor[0] for tensor in table)
            table = self.table = (
                columns + image_index * self.column_count,
                starts + image_index * len(columns),
                weights.repeat(batch_size, 1),
            )
        columns, starts, weights = (tensor[:batch_size].flatten() for tensor in table)
        return embedding_bag(columns, vectors, starts, mode="sum", per_sample_weights=weights)


@lru_cache(maxsize=16)
def _build_tiling(height: int, width: int, padding: tuple[int, int], is_input: bool) -> _Tiling:
    axes = []
    for input_size, axis_padding in zip((height, width), padding, strict=True):
        output_size = input_size + 2 * axis_padding - 2
        transform, size, offset = (_B.T, input_size, axis_padding) if is_input else (_A, output_size, 0)
        matrix = _NODES.new_zeros(math.ceil(output_size / 4), 6, output_size + 6)
        for tile, block in enumerate(matrix):
            block[:, 4 * tile : 4 * tile + transform.shape[1]] = transform
        axes.append(matrix[..., offset : offset + size])
    return _Tiling(*axes)
