"""The classifiers of the built-in defenses. Each maps images in [0, 1] to logits."""

from typing import assert_never

import torch
from torch import Tensor, nn

from blackbox_audit.config.training import ClassifierConfig
from blackbox_audit.errors import AuditError
from blackbox_audit.models.building_blocks import (
    Activation,
    ImageShape,
    build_convolution_stack,
    build_relu,
    convert_to_channels_last,
    initialize_weights,
)
from blackbox_audit.models.resize import BicubicResize
from blackbox_audit.torch_utils.batching import get_inference_batch_size
from blackbox_audit.torch_utils.layers import FastConv2d


def build_classifier(
    config: ClassifierConfig, image_shape: ImageShape, output_count: int, activation: Activation = build_relu
) -> nn.Module:
    match config.network:
        case "vgg16":
            return VGG16(image_shape, output_count, activation)
        case "resnet56":
            return ResNet56(image_shape, output_count, activation)
        case "small":
            if config.width is None:
                raise AuditError("classifier.network=small requires an integer classifier.width, got null.")
            return SmallCNN(image_shape, output_count, config.width, activation)
        case _:
            assert_never(config.network)


class SmallCNN(nn.Module):
    """Three convolutions and a dense layer. It replaces the paper's networks at smoke and laptop scale."""

    def __init__(
        self, image_shape: ImageShape, output_count: int, width: int, activation: Activation = build_relu
    ) -> None:
        super().__init__()
        layers, feature_count = build_convolution_stack(image_shape, width, activation)
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(feature_count, 128), activation(), nn.Linear(128, output_count)
        )
        convert_to_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images - 0.5)


class VGG16(nn.Module):
    """The paper's Fashion-MNIST classifier."""

    # Per stage: the channel count, and the dropout probability after each convolution except the last.
    STAGES = ((64, (0.3,)), (128, (0.4,)), (256, (0.4, 0.4)), (512, (0.4, 0.4)), (512, (0.4, 0.4)))

    def __init__(self, image_shape: ImageShape, output_count: int, activation: Activation = build_relu) -> None:
        super().__init__()
        channels, height, width = image_shape
        resized_size = (max(height, 32), max(width, 32))
        self.resize = BicubicResize((height, width), resized_size)
        layers: list[nn.Module] = []
        for out_channels, dropouts in self.STAGES:
            for dropout_or_pooling in (*map(nn.Dropout, dropouts), nn.MaxPool2d(2)):
                layers += [
                    FastConv2d(channels, out_channels, 3, padding=1),
                    activation(),
                    _build_batch_norm(out_channels),
                    dropout_or_pooling,
                ]
                channels = out_channels
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.Dropout(0.5),
            nn.Flatten(),
            nn.Linear(512 * (resized_size[0] // 32) * (resized_size[1] // 32), 512),
            activation(),
            nn.BatchNorm1d(512, eps=1e-3),
            nn.Linear(512, 512),
            activation(),
            nn.BatchNorm1d(512, eps=1e-3),
            nn.Dropout(0.5),
            nn.Linear(512, output_count),
        )
        initialize_weights(self, nn.init.xavier_uniform_)

    def forward(self, images: Tensor) -> Tensor:
        centered_images = self.resize(images) - 0.5
        if self.training:
            return self.head(self.features(centered_images))
        # Callers choose the batch size from the input's area, which the resize multiplies by up to 4.
        batches = centered_images.split(get_inference_batch_size(centered_images))
        return torch.cat([self.head(self.features(batch)) for batch in batches])


class ResNet56(nn.Module):
    """The paper's CIFAR-10 classifier: ResNet v2 (He et al., 2016) with 18 bottleneck blocks."""

    def __init__(self, image_shape: ImageShape, output_count: int, activation: Activation = build_relu) -> None:
        super().__init__()
        channels, *image_size = image_shape
        self.stem = nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), _build_batch_norm(16), build_relu())
        self.stages = nn.Sequential()
        for in_channels, bottleneck_channels, out_channels, stride in (
            (16, 16, 64, 1),
            (64, 64, 128, 2),
            (128, 128, 256, 2),
        ):
            first_block = _Bottleneck(
                in_channels, bottleneck_channels, out_channels, stride, activation, follows_stem=stride == 1
            )
            self.stages.append(
                nn.Sequential(
                    first_block,
                    *(_Bottleneck(out_channels, bottleneck_channels, out_channels, 1, activation) for _ in range(5)),
                )
            )
        map_height, map_width = (-(-length // 4) for length in image_size)
        pool_size = (min(map_height, 8), min(map_width, 8))
        feature_count = 256 * (map_height // pool_size[0]) * (map_width // pool_size[1])
        self.head = nn.Sequential(
            _build_batch_norm(256),
            activation(),
            nn.AvgPool2d(pool_size),
            nn.Flatten(),
            nn.Linear(feature_count, output_count),
        )
        initialize_weights(self, nn.init.kaiming_normal_)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(images - 0.5)))


class _Bottleneck(nn.Module):
    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int,
        activation: Activation,
        follows_stem: bool = False,
    ) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *([] if follows_stem else [_build_batch_norm(in_channels), activation()]),
            nn.Conv2d(in_channels, bottleneck_channels, 1, stride),
            _build_batch_norm(bottleneck_channels),
            activation(),
            FastConv2d(bottleneck_channels, bottleneck_channels, 3, padding=1),
            _build_batch_norm(bottleneck_channels),
            activation(),
            nn.Conv2d(bottleneck_channels, out_channels, 1),
        )
        self.shortcut = (
            nn.Identity() if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1, stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.branch(features) + self.shortcut(features)


def _build_batch_norm(channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels, eps=1e-3)  # Keras's epsilon, as in the authors' code
