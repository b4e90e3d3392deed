"""Transforms of RGB images: `offsets` (N, 3) in another color space, and blends with a grayscale image."""

import math

import torch
from kornia import color
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.batching import broadcast_to_pixels


def shift_hsv(images: Tensor, offsets: Tensor) -> Tensor:
    """The hue offset is a fraction of a full rotation. Hue is clipped, not wrapped."""
    channel_scales = images.new_tensor([2 * math.pi, 1, 1]).view(3, 1, 1)
    hsv_images = color.rgb_to_hsv(images) / channel_scales + broadcast_to_pixels(offsets)
    return color.hsv_to_rgb(hsv_images.clamp_(0, 1) * channel_scales)


def shift_xyz(images: Tensor, offsets: Tensor) -> Tensor:
    xyz_images = color.rgb_to_xyz(color.rgb_to_linear_rgb(images)) + broadcast_to_pixels(offsets)
    return color.linear_rgb_to_rgb(color.xyz_to_rgb(xyz_images.clamp_(0, 1)))


def shift_lab(images: Tensor, offsets: Tensor) -> Tensor:
    lab_images = color.rgb_to_lab(images) + broadcast_to_pixels(offsets)
    lab_images[:, 0].clamp_(0, 100)
    return color.lab_to_rgb(lab_images)


def shift_yuv(images: Tensor, offsets: Tensor) -> Tensor:
    yuv_images = color.rgb_to_yuv(images) + broadcast_to_pixels(offsets)
    yuv_images[:, 0].clamp_(0, 1)
    return color.yuv_to_rgb(yuv_images)


def mix_to_grayscale(images: Tensor, weights: Tensor) -> Tensor:
    """Set every channel to the mean of the three, weighted by `weights` (N, 3)."""
    return _compute_weighted_mean(images, weights).expand_as(images)


def blend_with_grayscale(images: Tensor, weights: Tensor, keep_fraction: Tensor) -> Tensor:
    """Interpolate between the weighted grayscale image and the input, by `keep_fraction` (N, 3)."""
    return _compute_weighted_mean(images, weights).lerp(images, broadcast_to_pixels(keep_fraction))


def mix_two_channels(images: Tensor, weights: Tensor, excluded_channel: Tensor) -> Tensor:
    """Set the two channels other than `excluded_channel` (N,) to their weighted mean."""
    keep_fraction = F.one_hot(excluded_channel, 3).to(images.dtype)
    return blend_with_grayscale(images, weights * (1 - keep_fraction), keep_fraction)


def blend_one_channel(images: Tensor, weights: Tensor, channel: Tensor, blend_fraction: Tensor) -> Tensor:
    """Blend one `channel` (N,) with the weighted mean of the other two, by `blend_fraction` (N,)."""
    channel_mask = F.one_hot(channel, 3).to(images.dtype)
    return blend_with_grayscale(images, weights * (1 - channel_mask), 1 - channel_mask * blend_fraction[:, None])


def _compute_weighted_mean(images: Tensor, weights: Tensor) -> Tensor:
    return torch.sum(images * broadcast_to_pixels(F.normalize(weights, p=1)), dim=1, keepdim=True)
