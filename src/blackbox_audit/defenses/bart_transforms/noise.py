"""Noise in the pixel domain and in the Fourier domain."""

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.defenses.bart_transforms.batching import apply_jointly_or_per_channel


def add_noise(images: Tensor, noise: Tensor) -> Tensor:
    return images + noise


def add_speckle_noise(images: Tensor, noise: Tensor) -> Tensor:
    return images.addcmul(images, noise)


def add_impulse_noise(images: Tensor, uniform_samples: Tensor, salt_fraction: float, pepper_fraction: float) -> Tensor:
    """Set `salt_fraction` of the elements to 1 and `pepper_fraction` to 0, selected by `uniform_samples`."""
    return images.masked_fill(uniform_samples < salt_fraction, 1).masked_fill_(
        uniform_samples >= 1 - pepper_fraction, 0
    )


def add_poisson_noise(images: Tensor, joint_channels: Tensor, seed: int) -> Tensor:
    """Add shot noise that decreases with the number of distinct values per channel, or in all joint channels.

    Its distribution depends on the pixels, so it cannot be sampled in advance. It is sampled on the CPU, where NumPy
    sorts and samples much faster than torch.
    """
    generator = np.random.default_rng(seed)

    def sample_noisy_images(images: Tensor) -> Tensor:
        values = images.flatten(1).numpy(force=True)
        distinct_count = 1 + np.count_nonzero(np.diff(np.sort(values)), axis=1, keepdims=True)
        photon_count = np.exp2(np.ceil(np.log2(distinct_count)))
        return torch.from_numpy(generator.poisson(values * photon_count) / photon_count).to(images).view(images.shape)

    return apply_jointly_or_per_channel(sample_noisy_images, joint_channels, images)


def perturb_spectrum(images: Tensor, keep_fraction: Tensor, gains: Tensor) -> Tensor:
    """Keep `keep_fraction` (N, C) of the frequencies at both ends of each axis, scaled by `gains` (N, H, W)."""

    def build_passband(length: int) -> Tensor:
        index = torch.arange(length, device=images.device)
        fraction = keep_fraction[:, :, None]
        return ((index < (length * fraction).floor()) | (index >= (length * (1 - fraction)).floor())).to(images.dtype)

    height, width = images.shape[2:]
    response = gains[:, None] * build_passband(height)[:, :, :, None] * build_passband(width)[:, :, None, :]
    # Taking the real part of the result equals averaging the response with that at the negated frequencies.
    negated_response = response.flip(2, 3).roll((1, 1), (2, 3))
    symmetric_response = response[..., : width // 2 + 1].lerp(negated_response[..., : width // 2 + 1], 0.5)
    return torch.fft.irfft2(torch.fft.rfft2(images) * symmetric_response, (height, width))
