"""Float32 CPU kernels for the input gradient of convolutions with frozen weights, and their per-thread state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import fold, pad, pixel_shuffle, pixel_unshuffle

from blackbox_audit.torch_utils.winograd import WinogradKernel

# Below these sizes, the extra calls and Winograd's larger filters cost more than the saved multiplications.
MIN_BATCH_PIXELS = 3000
_MIN_LAYER_PIXELS = 200
_MIN_CHANNELS = 32
_MIN_FEATURE_SIZE = 7
_MAX_LAYER_PIXELS = 128 * 32 * 32  # Winograd's index tables take 400 bytes per pixel
_MAX_IMAGE_CHANNELS = 3
_MAX_DENSE_POSITIONS = 4
# The rounding error of a gradient, relative to the image's largest gradient.
_GRADIENT_ROUNDING_ERROR = 2e-7

Pair = tuple[int, int]


class FrozenKernel(ABC):
    """The filters of one convolution without groups or dilation, transformed for one input size."""

    def __init__(self, weight: Tensor, input_size: torch.Size, stride: Pair, padding: Pair) -> None:
        self.source_weight = weight  # The reference keeps its id, which is in the cache key, from being reused.
        self.weight = weight.to(memory_format=torch.channels_last)
        self.input_size, self.stride, self.padding = input_size, stride, padding

    def forward(self, inputs: Tensor, bias: Tensor | None, approximate: bool) -> Tensor:
        return torch.conv2d(inputs, self.weight, bias, self.stride, self.padding)

    @abstractmethod
    def backward(self, gradient: Tensor) -> Tensor:
        """Return the input gradient for the output gradient `gradient`."""


class KernelCache(dict[tuple, FrozenKernel]):
    """The kernels of one model. Threads can share them for as long as the weights are constant."""

    def select_kernel(self, inputs: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> FrozenKernel | None:
        """Return the fastest kernel for this convolution, or None if that is torch's."""
        kernel_class: type[FrozenKernel]
        is_image_input = weight.shape[1] <= _MAX_IMAGE_CHANNELS
        if is_image_input and (weight.shape[2:], stride) == ((3, 3), (1, 1)):
            kernel_class = _InputLayerKernel
        elif is_image_input and stride[0] == stride[1] > 1:
            kernel_class = _StridedInputLayerKernel
        elif inputs.shape[2:].numel() <= _MAX_DENSE_POSITIONS < weight.shape[2:].numel():
            kernel_class = _DenseKernel
        elif is_winograd_faster(inputs, weight, stride):
            kernel_class = FrozenWinogradKernel
        else:
            return None
        key = kernel_class, id(weight), inputs.shape[2:], stride, padding
        if key not in self:
            self[key] = kernel_class(weight, inputs.shape[2:], stride, padding)
        return self[key]


@dataclass
class KernelState:
    """The kernel selection for the current forward pass in one thread."""

    cache: KernelCache | None
    """None disables the kernels."""
    is_batch_large_enough: bool = False
    approximate: bool = False
    """Use Winograd's forward pass too. Its rounding flips a few near ties in ReLUs and pooling, which hardly
    affects one gradient but is amplified by a sequence of sign steps."""
    has_approximated: bool = False

    def begin_forward_pass(self, images: Tensor, approximate: bool) -> None:
        self.is_batch_large_enough = count_pixels(images) >= MIN_BATCH_PIXELS
        self.approximate, self.has_approximated = approximate, False


_kernel_state: ContextVar[KernelState | None] = ContextVar("kernel_state", default=None)


def get_kernel_state() -> KernelState | None:
    return _kernel_state.get()


@contextmanager
def use_frozen_kernels(cache: KernelCache | None) -> Iterator[KernelState]:
    """Let the layers of `layers.py` use the kernels in this thread.

    The context must include the backward pass, in which activation checkpointing repeats the forward pass.
    """
    state = KernelState(cache)
    token = _kernel_state.set(state)
    try:
        yield state
    finally:
        _kernel_state.reset(token)


def count_pixels(images: Tensor) -> int:
    return images.numel() // images.shape[1]


def is_winograd_faster(inputs: Tensor, weight: Tensor, stride: Pair) -> bool:
    return (
        # set_float32_matmul_precision can round the products to bfloat16, and the transforms would amplify that.
        torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and (weight.shape[2:], stride) == ((3, 3), (1, 1))
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and min(inputs.shape[2:]) >= _MIN_FEATURE_SIZE
        and _MIN_LAYER_PIXELS <= count_pixels(inputs) <= _MAX_LAYER_PIXELS
    )


class _InputLayerKernel(FrozenKernel):
    """An image has too few channels to fill a SIMD register, so the gradient gets one channel per filter tap."""

    def backward(self, gradient: Tensor) -> Tensor:
        tap_gradients = torch.conv2d(gradient, self.weight.flatten(1).T[:, :, None, None])
        gradient = fold(tap_gradients.flatten(2), self.input_size, 3, padding=self.padding)
        # A sign step would turn the rounding error of an exact zero into a full step.
        magnitude = gradient.abs()
        return gradient.masked_fill_(magnitude < _GRADIENT_ROUNDING_ERROR * magnitude.amax((1, 2, 3), keepdim=True), 0)


class _StridedInputLayerKernel(FrozenKernel):
    """The gradient as a sub-pixel convolution, which has `stride ** 2` times as many channels as the image."""

    def __init__(self, weight: Tensor, input_size: torch.Size, stride: Pair, padding: Pair) -> None:
        super().__init__(weight, input_size, stride, padding)
        padded_weight = pad(weight, (0, -weight.shape[3] % stride[0], 0, -weight.shape[2] % stride[0]))
        subpixel_weight = pixel_unshuffle(padded_weight, stride[0]).transpose(0, 1).flip(2, 3)
        self.subpixel_weight = subpixel_weight.contiguous(memory_format=torch.channels_last)

    def backward(self, gradient: Tensor) -> Tensor:
        full_padding = [size - 1 for size in self.subpixel_weight.shape[2:]]
        gradient = pixel_shuffle(torch.conv2d(gradient, self.subpixel_weight, padding=full_padding), self.stride[0])
        (top, left), (height, width) = self.padding, self.input_size
        # Negative padding crops. Positive padding adds the trailing pixels that no window covers.
        return pad(gradient, (-left, left + width - gradient.shape[3], -top, top + height - gradient.shape[2]))


class _DenseKernel(FrozenKernel):
    """A convolution of a feature map smaller than the filter as one matrix product, without the taps on padding."""

    def __init__(self, weight: Tensor, input_size: torch.Size, stride: Pair, padding: Pair) -> None:
        super().__init__(weight, input_size, stride, padding)
        tap_numbers = torch.arange(1.0, weight.shape[2:].numel() + 1, dtype=weight.dtype).view(1, 1, *weight.shape[2:])
        impulses = torch.eye(input_size.numel(), dtype=weight.dtype).view(-1, 1, *input_size)
        # For each input and output position, the number of the tap that connects them, or 0.
        connecting_taps = torch.conv2d(impulses, tap_numbers, None, stride, padding).round().long()
        self.output_size = connecting_taps.shape[2:]
        taps = self.weight.permute(2, 3, 0, 1).flatten(0, 1).unbind()
        blocks = [torch.zeros_like(taps[0]), *taps]
        rows = connecting_taps.flatten(1).T.tolist()
        self.matrix = torch.cat([torch.cat([blocks[tap_number] for tap_number in row], 1) for row in rows])

    def forward(self, inputs: Tensor, bias: Tensor | None, approximate: bool) -> Tensor:
        output = self._multiply_features(inputs, self.matrix.T, self.output_size)
        return output if bias is None else output.add_(bias[:, None, None])

    def backward(self, gradient: Tensor) -> Tensor:
        return self._multiply_features(gradient, self.matrix, self.input_size)

    @staticmethod
    def _multiply_features(features: Tensor, matrix: Tensor, result_size: torch.Size) -> Tensor:
        products = features.permute(0, 2, 3, 1).flatten(1) @ matrix
        return products.view(len(features), *result_size, -1).permute(0, 3, 1, 2)


class FrozenWinogradKernel(FrozenKernel):
    def __init__(self, weight: Tensor, input_size: torch.Size, stride: Pair, padding: Pair) -> None:
        super().__init__(weight, input_size, stride, padding)
        self.winograd_kernel = WinogradKernel(weight, input_size[0], input_size[1], padding)

    def forward(self, inputs: Tensor, bias: Tensor | None, approximate: bool) -> Tensor:
        if not approximate:
            return super().forward(inputs, bias, approximate)
        return self.winograd_kernel.forward(inputs, bias)

    def backward(self, gradient: Tensor) -> Tensor:
        """Skip the images whose gradient is zero: in C&W and EAD, up to half of the batch is already adversarial."""
        is_nonzero = gradient.amax((1, 2, 3)) != 0
        if not is_nonzero.all():
            is_nonzero |= gradient.amin((1, 2, 3)) != 0
        if is_nonzero.all():
            return self.winograd_kernel.backward(gradient)[0]
        input_gradient = gradient.new_zeros(len(gradient), *self.input_size, self.weight.shape[1])
        if is_nonzero.any():
            indices = is_nonzero.nonzero().flatten()
            nonzero_gradient = gradient.permute(0, 2, 3, 1).index_select(0, indices).permute(0, 3, 1, 2)
            input_gradient.index_copy_(
                0, indices, self.winograd_kernel.backward(nonzero_gradient)[0].permute(0, 2, 3, 1)
            )
        return input_gradient.permute(0, 3, 1, 2)


class FrozenConvolution(torch.autograd.Function):
    """A convolution that is differentiable with respect to its input only."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, kernel: FrozenKernel, bias: Tensor | None, approximate: bool) -> Tensor:
        context.kernel = kernel
        # Autograd forbids an in-place ReLU on a view that a custom function created.
        return kernel.forward(inputs, bias, approximate).detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.kernel.backward(gradient), None, None, None
