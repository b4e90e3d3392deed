"""Drop-in replacements for standard layers that are faster on a CPU."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import elu, max_pool2d

from blackbox_audit.torch_utils.kernels import (
    FrozenConvolution,
    FrozenWinogradKernel,
    get_kernel_state,
    is_winograd_faster,
)
from blackbox_audit.torch_utils.winograd import TrainableConvolution

# The rounding error of Winograd's forward pass, relative to the image's largest activation.
_ACTIVATION_ROUNDING_ERROR = 5e-7


class FastConv2d(nn.Conv2d):
    """`nn.Conv2d` with faster float32 CPU kernels, in training and in attacks.

    `allow_approximation` lets an attack use Winograd's forward pass, whose rounding makes equal activations unequal.
    Leave it off in a network that compares activations, as k-WTA does.
    """

    def __init__(self, *args: Any, allow_approximation: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_approximation = allow_approximation

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._is_supported(inputs):
            return super().forward(inputs)
        weight, bias = self.weight, self.bias
        stride, padding = (self.stride[0], self.stride[1]), self._resolve_padding()
        if self.training and is_winograd_faster(inputs, weight, stride):
            return TrainableConvolution.apply(inputs, weight, bias, padding)
        state = get_kernel_state()
        is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
        if state is None or state.cache is None or not state.is_batch_large_enough or is_trainable:
            return super().forward(inputs)
        if (kernel := state.cache.select_kernel(inputs, weight, stride, padding)) is None:
            return super().forward(inputs)
        approximate = state.approximate and self.allow_approximation and isinstance(kernel, FrozenWinogradKernel)
        state.has_approximated |= approximate
        return FrozenConvolution.apply(inputs, kernel, bias, approximate)

    def _is_supported(self, inputs: Tensor) -> bool:
        return (
            (self.dilation, self.groups, self.padding_mode) == ((1, 1), 1, "zeros")
            and (self.padding != "same" or all(size % 2 for size in self.kernel_size))
            and inputs.is_cpu
            and inputs.ndim == 4
            and inputs.shape[1] == self.in_channels
            and inputs.dtype == self.weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        )

    def _resolve_padding(self) -> tuple[int, int]:
        if isinstance(self.padding, str):
            return {"valid": (0, 0), "same": (self.kernel_size[0] // 2, self.kernel_size[1] // 2)}[self.padding]
        return self.padding[0], self.padding[1]


class TieStableMaxPool2d(nn.MaxPool2d):
    """`nn.MaxPool2d` that still selects the first of equal values after an approximate `FastConv2d`."""

    def forward(self, inputs: Tensor) -> Tensor:
        size = self.kernel_size
        return super().forward(_break_ties(inputs, (size, size) if isinstance(size, int) else tuple(size)))


class MaxPool2x2(nn.Module):
    """Tie-stable 2x2 max pooling that skips the argmax indices, torch's main cost, if no gradient is required."""

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad or not inputs.is_cpu:
            return max_pool2d(_break_ties(inputs, (2, 2)), 2)
        row_maxima = inputs[:, :, :-1:2].maximum(inputs[:, :, 1::2])
        return row_maxima[:, :, :, :-1:2].maximum(row_maxima[:, :, :, 1::2])


def _break_ties(inputs: Tensor, window_size: tuple[int, ...]) -> Tensor:
    """Subtract an offset just above Winograd's rounding error for each successive position in a pooling window.

    Max pooling routes the gradient to the first of equal values, which are common on a constant background. Without
    the offsets, rounding would select one of them arbitrarily.
    """
    state = get_kernel_state()
    if not (state and state.has_approximated and inputs.requires_grad):
        return inputs
    max_activation = inputs.detach().amax((-3, -2, -1), keepdim=True)
    positions = _compute_window_positions(inputs.shape[-3:], window_size)
    return inputs.addcmul(positions, max_activation, value=-_ACTIVATION_ROUNDING_ERROR)


@lru_cache(maxsize=16)
def _compute_window_positions(shape: torch.Size, window_size: tuple[int, ...]) -> Tensor:
    """Return each element's row-major index within its pooling window."""
    height, width = window_size[0], window_size[-1]
    positions = torch.arange(shape[1])[:, None] % height * width + torch.arange(shape[2]) % width
    return positions.float().expand(1, *shape).contiguous(memory_format=torch.channels_last)[0]


class Elu(nn.Module):
    """ELU to within 1e-7. On a CPU, torch's uses expm1, which costs more than the adjacent convolutions."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _EluByExp.apply(inputs) if inputs.is_cpu else elu(inputs)


class _EluByExp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        # exp(x) - 1 needs float32 for small x. It exceeds x for x < 0, so the ELU is the maximum of the two.
        negative_branch = inputs.clamp_max(0).to(torch.promote_types(inputs.dtype, torch.float32)).exp_().sub_(1)
        output = negative_branch.to(inputs.dtype).clamp_min_(inputs)
        context.save_for_backward(output)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return context.saved_tensors[0].clamp_max(0).add_(1).mul_(gradient)


class InPlaceReLU6(nn.Module):
    """ReLU6 that differentiates with its output. torch's in-place ReLU6 copies its input for the backward pass."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _InPlaceReLU6.apply(inputs)


class _InPlaceReLU6(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.mark_dirty(inputs.clamp_(0, 6))
        context.save_for_backward(inputs)
        return inputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, context.saved_tensors[0], 0, 6)
