"""The ten transform groups and their parameter distributions, as used by Mahmood et al. (2021)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from blackbox_audit.defenses.bart_transforms import (
    color,
    compression,
    contrast,
    disk_filters,
    geometry,
    noise,
    smoothing,
    wavelets,
)
from blackbox_audit.defenses.bart_transforms.sampler import ParameterSampler
from blackbox_audit.errors import AuditError

TransformParameters = dict[str, Any]


@dataclass(frozen=True)
class Transform:
    apply: Callable[..., Tensor]
    sample_parameters: Callable[[ParameterSampler], TransformParameters]  # Returns the keyword arguments of `apply`.

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return self.apply(images, **self.sample_parameters(ParameterSampler(images, generator))).clamp(0, 1)


@dataclass(frozen=True)
class TransformGroup:
    transforms: tuple[Transform, ...]
    rgb_only: bool = False
    uniform_selection: bool = False
    scheduling_cost: int = 0  # Rank of the fixed cost per call. See `chain.schedule_groups`.

    def sample_transform_indices(self, sampler: ParameterSampler) -> Tensor:
        """Sample the index of each image's transform."""
        sample_index = sampler.sample_integer if self.uniform_selection else sampler.sample_rounded_uniform
        return sample_index(0, len(self.transforms) - 1)


def get_groups(channels: int) -> tuple[TransformGroup, ...]:
    """Return the ten groups for RGB images, or the eight that apply to grayscale images."""
    if channels not in (1, 3):
        raise AuditError(f"BaRT requires images with 1 or 3 channels, got {channels} channels.")
    return tuple(group for group in GROUPS if channels == 3 or not group.rgb_only)


def _scale_length(length_at_32: int, size: int) -> int:
    """Scale a length with the image size. The result equals the authors' value at both 28 and 32 pixels."""
    return round(length_at_32 * size / 32)


def _sample_swirl_parameters(sampler: ParameterSampler) -> TransformParameters:
    return {
        "strength": sampler.sample_uniform(0.01, 2),
        "radius": sampler.sample_integer(1, _scale_length(25, min(sampler.height, sampler.width))),
        "row": sampler.sample_integer(1, sampler.height),
        "column": sampler.sample_integer(1, sampler.width),
    }


def _sample_gaussian_noise(sampler: ParameterSampler) -> TransformParameters:
    return {"noise": sampler.sample_normal(0.1, *sampler.images.shape[1:])}


def _create_impulse_sampler(
    salt_fraction: float, pepper_fraction: float
) -> Callable[[ParameterSampler], TransformParameters]:
    return lambda sampler: {
        "uniform_samples": sampler.sample_uniform(0, 1, *sampler.images.shape[1:]),
        "salt_fraction": salt_fraction,
        "pepper_fraction": pepper_fraction,
    }


def _sample_spectrum_parameters(sampler: ParameterSampler) -> TransformParameters:
    return {
        "keep_fraction": sampler.sample_uniform(0, 0.95, sampler.channels),
        "gains": sampler.sample_uniform(0.98, 1.02, sampler.height, sampler.width),
    }


def _sample_crop_margins(sampler: ParameterSampler) -> TransformParameters:
    return {
        "margins": torch.cat(
            [sampler.sample_integer(1, _scale_length(6, size), 2) for size in (sampler.height, sampler.width)], dim=1
        )
    }


def _sample_seam_counts(sampler: ParameterSampler) -> TransformParameters:
    max_count = _scale_length(6, min(sampler.height, sampler.width))
    first_count, second_count = sampler.sample_integer(1, max_count), sampler.sample_integer(1, max_count)
    both_axes = sampler.sample_bernoulli()
    is_vertical = second_count <= max_count // 2
    return {
        "vertical_count": first_count * (both_axes | is_vertical),
        "horizontal_count": torch.where(both_axes, second_count, first_count * ~is_vertical),
    }


def _create_offset_sampler(*bounds: float) -> Callable[[ParameterSampler], TransformParameters]:
    return lambda sampler: {"offsets": sampler.sample_uniform(-1, 1, 3) * sampler.images.new_tensor(bounds)}


def _sample_clahe_parameters(sampler: ParameterSampler) -> TransformParameters:
    sizes = [
        sampler.sample_rounded_uniform(size / 10, size / 6, sampler.channels)
        for size in (sampler.height, sampler.width)
    ]
    return {
        "value_only": sampler.sample_bernoulli(),
        "tile_sizes": torch.stack(sizes, dim=2),
        "clip_limit": sampler.sample_uniform(0.01, 0.04, sampler.channels),
    }


def _sample_percentiles(sampler: ParameterSampler) -> TransformParameters:
    return {
        "joint_channels": sampler.sample_bernoulli(),
        "low": sampler.sample_uniform(1, 4, sampler.channels),
        "high": sampler.sample_uniform(96, 99, sampler.channels),
    }


def _sample_channel_weights(sampler: ParameterSampler) -> TransformParameters:
    return {"weights": sampler.sample_uniform(0, 1, 3)}


def _create_radius_sampler(max_radius: int) -> Callable[[ParameterSampler], TransformParameters]:
    return lambda sampler: {
        "radii": sampler.tie_channels_randomly(sampler.sample_rounded_uniform(2, max_radius, sampler.channels))
    }


def _sample_bilateral_parameters(sampler: ParameterSampler) -> TransformParameters:
    return {
        "radii": sampler.sample_rounded_uniform(2, 20, sampler.channels),
        "lower_range": sampler.sample_rounded_uniform(5, 20, sampler.channels),
        "upper_range": sampler.sample_rounded_uniform(5, 20, sampler.channels),
    }


def _sample_total_variation_parameters(sampler: ParameterSampler) -> TransformParameters:
    return {
        "joint_channels": sampler.sample_bernoulli(),
        "weight": sampler.expand_to_channels(sampler.sample_uniform(0.05, 0.25)),
    }


def _sample_wavelet_parameters(sampler: ParameterSampler) -> TransformParameters:
    is_rgb = sampler.channels == 3
    return {
        "soft_threshold": sampler.sample_bernoulli() & is_rgb,
        "in_ycbcr": sampler.sample_bernoulli() & is_rgb,
        "cycle_spin": sampler.sample_bernoulli(),
    }


def _sample_non_local_means_parameters(sampler: ParameterSampler) -> TransformParameters:
    return {
        "joint_channels": sampler.sample_bernoulli(),
        "patch_size": sampler.expand_to_channels(torch.where(sampler.sample_integer(1, 3) == 1, 5, 7)),
        "search_radius": sampler.expand_to_channels(sampler.sample_integer(6, 11)),
        "strength": sampler.expand_to_channels(sampler.sample_uniform(0.6, 1.15)),
    }


PRECISION = TransformGroup(
    (
        Transform(
            compression.reduce_precision,
            lambda sampler: {
                "level_count": sampler.tie_channels_randomly(sampler.sample_integer(8, 200, sampler.channels))
            },
        ),
    ),
)
JPEG = TransformGroup(
    (Transform(compression.compress_jpeg, lambda sampler: {"quality": sampler.sample_integer(55, 95)}),)
)
SWIRL = TransformGroup((Transform(geometry.apply_swirl, _sample_swirl_parameters),))
# The paper counts these six noise types as one of its 25 transforms.
NOISE = TransformGroup(
    (
        Transform(noise.add_noise, _sample_gaussian_noise),
        Transform(
            noise.add_poisson_noise,
            lambda sampler: {"joint_channels": sampler.sample_bernoulli(), "seed": sampler.sample_seed()},
        ),
        Transform(noise.add_impulse_noise, _create_impulse_sampler(salt_fraction=0.05, pepper_fraction=0)),
        Transform(noise.add_impulse_noise, _create_impulse_sampler(salt_fraction=0, pepper_fraction=0.05)),
        Transform(noise.add_impulse_noise, _create_impulse_sampler(salt_fraction=0.025, pepper_fraction=0.025)),
        Transform(noise.add_speckle_noise, _sample_gaussian_noise),
    ),
    uniform_selection=True,
)
FFT = TransformGroup((Transform(noise.perturb_spectrum, _sample_spectrum_parameters),))
ZOOM = TransformGroup(
    (Transform(geometry.crop_and_resize, _sample_crop_margins), Transform(geometry.carve_seams, _sample_seam_counts)),
    scheduling_cost=2,
)
COLOR_SPACE = TransformGroup(
    (
        Transform(color.shift_hsv, _create_offset_sampler(0.05, 0.25, 0.25)),
        Transform(color.shift_xyz, _create_offset_sampler(0.05, 0.05, 0.05)),
        Transform(color.shift_lab, _create_offset_sampler(5, 2, 2)),
        Transform(color.shift_yuv, _create_offset_sampler(0.05, 0.02, 0.02)),
    ),
    rgb_only=True,
)
CONTRAST = TransformGroup(
    (
        Transform(contrast.equalize_histogram, lambda sampler: {"bin_count": sampler.sample_integer(40, 256)}),
        Transform(contrast.equalize_adaptive_histogram, _sample_clahe_parameters),
        Transform(contrast.stretch_percentiles, _sample_percentiles),
    ),
    scheduling_cost=1,
)
GRAYSCALE_MIX = TransformGroup(
    (
        Transform(color.mix_to_grayscale, _sample_channel_weights),
        Transform(
            color.blend_with_grayscale,
            lambda sampler: (
                _sample_channel_weights(sampler) | {"keep_fraction": sampler.sample_uniform(0, 1, 3).clamp(min=0.2)}
            ),
        ),
        Transform(
            color.mix_two_channels,
            lambda sampler: _sample_channel_weights(sampler) | {"excluded_channel": sampler.sample_integer(0, 2)},
        ),
        Transform(
            color.blend_one_channel,
            lambda sampler: (
                _sample_channel_weights(sampler)
                | {"channel": sampler.sample_integer(0, 2), "blend_fraction": sampler.sample_uniform(0.1, 0.9)}
            ),
        ),
    ),
    rgb_only=True,
)
DENOISING = TransformGroup(
    (
        Transform(
            smoothing.apply_gaussian_blur,
            lambda sampler: {"sigma": sampler.tie_channels_randomly(sampler.sample_uniform(0.1, 3, sampler.channels))},
        ),
        Transform(disk_filters.apply_median_filter, _create_radius_sampler(5)),
        Transform(disk_filters.apply_mean_filter, _create_radius_sampler(3)),
        Transform(disk_filters.apply_bilateral_filter, _sample_bilateral_parameters),
        Transform(smoothing.denoise_total_variation, _sample_total_variation_parameters),
        Transform(wavelets.denoise_wavelet, _sample_wavelet_parameters),
        Transform(smoothing.denoise_non_local_means, _sample_non_local_means_parameters),
    ),
    scheduling_cost=3,
)
GROUPS = (PRECISION, JPEG, SWIRL, NOISE, FFT, ZOOM, COLOR_SPACE, CONTRAST, GRAYSCALE_MIX, DENOISING)
