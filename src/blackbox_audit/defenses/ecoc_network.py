"""A member of the ECOC ensemble at paper scale: a shared trunk, one head per bit, and training augmentation."""

import math
from itertools import pairwise

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import elu, pad

from blackbox_audit.config.base import BaseConfig, Fraction
from blackbox_audit.models.building_blocks import ImageShape, convert_to_channels_last
from blackbox_audit.torch_utils.affine import apply_random_affine_transform, augment_images
from blackbox_audit.torch_utils.layers import FastConv2d


class EcocNetworkConfig(BaseConfig):
    trunk: tuple[PositiveInt, PositiveInt, PositiveInt]
    head: PositiveInt
    batch_norm: bool
    noise: NonNegativeFloat
    augment: bool
    shift: NonNegativeFloat
    degrees: NonNegativeFloat
    blend: Fraction
    blend_degrees: NonNegativeFloat


class BitNetwork(nn.Module):
    """The heads, including their dense layers, are computed in parallel as groups of one convolution."""

    def __init__(self, image_shape: ImageShape, bit_count: int, config: EcocNetworkConfig) -> None:
        super().__init__()
        self.config = config
        channels, height, width = image_shape
        layers: list[nn.Module] = []
        for out_channels, kernel_size in zip(config.trunk, (5, 3, 3), strict=True):
            for layer_kernel_size, stride in ((kernel_size, 1), (kernel_size, 1), (3, 2)):
                normalization_layer = nn.BatchNorm2d(out_channels, eps=1e-3) if config.batch_norm else nn.Identity()
                layers += [
                    _SamePaddingConv(channels, out_channels, layer_kernel_size, stride),
                    nn.ELU(),
                    normalization_layer,
                ]
                channels = out_channels
        self.trunk = nn.Sequential(*layers[:-1])

        head_channels = config.head
        self.heads = nn.Sequential(_SamePaddingConv(1, head_channels, 5, 2, bit_count, shared_input=True), nn.ELU())
        for _ in range(2):
            self.heads.extend([_SamePaddingConv(head_channels, head_channels, 3, 2, bit_count), nn.ELU()])
        # A convolution of the concatenated trunk and head channels equals the sum of a convolution of each.
        self.trunk_projection = _SamePaddingConv(
            channels, head_channels, 2, 1, bit_count, shared_input=True, extra_fan_in=head_channels, bias=False
        )
        self.head_projection = _SamePaddingConv(head_channels, head_channels, 2, 1, bit_count, extra_fan_in=channels)
        self.fusion = _SamePaddingConv(head_channels, head_channels, 2, 1, bit_count)
        self.dense = nn.Sequential()
        for in_channels, out_channels in pairwise(
            [head_channels * math.ceil(height / 8) * math.ceil(width / 8), 16, 8, 4]
        ):
            self.dense.extend([_SamePaddingConv(in_channels, out_channels, 1, 1, bit_count), nn.ELU()])
        self.dense.extend([_SamePaddingConv(4, 2, 1, 1, bit_count), _SamePaddingConv(2, 1, 1, 1, bit_count)])
        convert_to_channels_last(self)

    def forward(self, images: Tensor) -> Tensor:
        trunk = self.trunk(self._preprocess_images(images))
        heads = self.heads(self._preprocess_images(_convert_to_grayscale(images)))
        features = elu(self.fusion(elu(self.trunk_projection(trunk) + self.head_projection(heads))))
        return self.dense(features.flatten(1)[:, :, None, None]).flatten(1)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        centered_images = images - 0.5
        return (augment_batch(centered_images, self.config) if self.training else centered_images).clamp(-0.5, 0.5)


def _convert_to_grayscale(images: Tensor) -> Tensor:
    # torchvision has this function, but its import takes seconds.
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return 0.2989 * red + 0.5870 * green + 0.1140 * blue


class _SamePaddingConv(FastConv2d):
    """`parallel_count` convolutions with TensorFlow's "same" padding, each with Keras's Glorot initialization.

    `extra_fan_in` is the input channel count of a second convolution whose output is added to this one's.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int,
        parallel_count: int = 1,
        shared_input: bool = False,
        extra_fan_in: int = 0,
        bias: bool = True,
    ) -> None:
        group_count = 1 if shared_input else parallel_count
        super().__init__(
            in_channels * group_count, out_channels * parallel_count, kernel_size, stride, groups=group_count, bias=bias
        )
        glorot_bound = math.sqrt(6 / ((in_channels + extra_fan_in + out_channels) * kernel_size**2))
        nn.init.uniform_(self.weight, -glorot_bound, glorot_bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        kernel_size, stride = self.kernel_size[0], self.stride[0]
        row_padding, column_padding = (max(kernel_size - 1 - (length - 1) % stride, 0) for length in features.shape[2:])
        top, left = row_padding // 2, column_padding // 2
        return super().forward(pad(features, (left, column_padding - left, top, row_padding - top)))


def augment_batch(centered_images: Tensor, config: EcocNetworkConfig) -> Tensor:
    """Add noise, optionally shift, rotate and flip, and blend each image with another image of the batch."""
    batch_size, device = len(centered_images), centered_images.device
    images = centered_images + config.noise * torch.randn_like(centered_images)
    if config.augment:
        images = apply_random_affine_transform(images, config.shift, config.degrees)
        images = augment_images(images, flip=True, max_shift=0)
    blend_images = apply_random_affine_transform(
        images[torch.randperm(batch_size, device=device)], config.shift, config.blend_degrees
    )
    return images.lerp(blend_images.clamp(-0.5, 0.5), config.blend)
