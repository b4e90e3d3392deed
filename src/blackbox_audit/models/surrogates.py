"""The strong adversary's surrogate models: small networks with different inductive biases."""

import torch
from torch import Tensor, nn

from blackbox_audit.models.building_blocks import (
    ImageShape,
    build_convolution_stack,
    build_relu,
    convert_to_channels_last,
)

_MAX_MLP_IMAGE_SIZE = 40


def build_surrogate(architecture: str, image_shape: ImageShape, output_count: int, width: int) -> nn.Module:
    match architecture:
        case "mlp":
            return MLP(image_shape, output_count, 16 * width)
        case "row_cnn":
            return RowCNN(image_shape, output_count, 4 * width)
        case "cnn":
            return SmoothCNN(image_shape, output_count, width)
        case _:
            raise ValueError(f"architecture must be 'mlp', 'row_cnn' or 'cnn', got {architecture!r}.")


class SmoothCNN(nn.Module):
    """Three convolutions with SiLU and a linear head. Its input gradient is less noisy than that of a ReLU network."""

    def __init__(self, image_shape: ImageShape, output_count: int, width: int) -> None:
        super().__init__()
        layers, feature_count = build_convolution_stack(image_shape, width, nn.SiLU)
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, output_count))
        convert_to_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5)


class MLP(nn.Module):
    def __init__(self, image_shape: ImageShape, output_count: int, hidden_units: int) -> None:
        super().__init__()
        channels, height, width = image_shape
        pool_height, pool_width = (-(-length // _MAX_MLP_IMAGE_SIZE) for length in (height, width))
        self.layers = nn.Sequential(
            nn.AvgPool2d((pool_height, pool_width)) if pool_height * pool_width > 1 else nn.Identity(),
            nn.Flatten(),
            nn.Linear(channels * (height // pool_height) * (width // pool_width), hidden_units),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_units, hidden_units),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_units, output_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5)


class RowCNN(nn.Module):
    """A 1D CNN along the height axis, which treats all pixels of a row as input channels."""

    def __init__(self, image_shape: ImageShape, output_count: int, hidden_channels: int) -> None:
        super().__init__()
        channels, height, width = image_shape
        layers: list[nn.Module] = []
        for in_channels, pool_size in ((channels * width, 2), (hidden_channels, 2), (hidden_channels, 1)):
            layers += [
                nn.Conv2d(in_channels, hidden_channels, (1, 3), padding=(0, 1), bias=False),
                nn.MaxPool2d((1, pool_size)),
            ]
            layers += [nn.BatchNorm2d(hidden_channels, momentum=0.25), build_relu()]
        self.layers = nn.Sequential(
            *layers,
            nn.Flatten(),
            nn.Linear(hidden_channels * (height // 4), 128),
            build_relu(),
            nn.Linear(128, output_count),
        )
        convert_to_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        row_features = (images - 0.5).transpose(2, 3).flatten(1, 2)[:, :, None]
        return self.layers(row_features.contiguous(memory_format=torch.channels_last))
