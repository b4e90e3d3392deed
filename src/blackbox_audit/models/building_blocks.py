"""The layers and the initialization that classifiers and surrogate models share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.layers import FastConv2d, MaxPool2x2

_MAX_FEATURE_MAP_SIZE = 8
ImageShape = tuple[int, int, int]
Activation = Callable[[], nn.Module]


def build_relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def convert_to_channels_last(network: nn.Module) -> None:
    """Convert `network` in place to the memory format in which convolutions and pooling are fastest."""
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def build_convolution_stack(image_shape: ImageShape, width: int, activation: Activation) -> tuple[list[nn.Module], int]:
    """Return the layers of three convolution blocks, and the number of features that they output."""
    channels, *image_size = image_shape
    # The first convolution is strided for large images, so that the cost stays near that of 64x64 images.
    row_stride, column_stride = (-(-length // (8 * _MAX_FEATURE_MAP_SIZE + 7)) for length in image_size)
    layers: list[nn.Module] = []
    for out_channels, stride in ((width, (row_stride, column_stride)), (2 * width, (1, 1)), (4 * width, (1, 1))):
        kernel_size = (stride[0] + 2, stride[1] + 2)
        # Pooling before normalization reduces the values to normalize by a factor of 4.
        layers += [FastConv2d(channels, out_channels, kernel_size, stride, padding=1, bias=False), MaxPool2x2()]
        # With lower momentum, the running statistics would be stale after a few dozen steps.
        layers += [nn.BatchNorm2d(out_channels, momentum=0.25), activation()]
        channels = out_channels
    feature_count = channels * (image_size[0] // row_stride // 8) * (image_size[1] // column_stride // 8)
    return layers, feature_count


def initialize_weights(network: nn.Module, initializer: Callable[[Tensor], Tensor]) -> None:
    """Apply `initializer` to the weight of every convolution and dense layer, and zero its bias."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            initializer(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
    convert_to_channels_last(network)
