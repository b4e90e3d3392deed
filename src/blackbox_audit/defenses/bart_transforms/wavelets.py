"""Wavelet denoising by BayesShrink (Chang, Yu and Vetterli 2000), and wavelet noise estimation."""

import torch
from kornia.color import rgb_to_ycbcr, ycbcr_to_rgb
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.batching import apply_per_key, broadcast_to_pixels

# Twice the orthonormal basis, which is its own inverse.
HAAR_BASIS = ((1, 1, 1, 1), (1, -1, 1, -1), (1, 1, -1, -1), (1, -1, -1, 1))
DAUBECHIES_HIGH_PASS = (-0.1294095226, -0.2241438680, 0.8365163037, -0.4829629131)
NORMAL_QUARTILE = 0.6744897502


def denoise_wavelet(images: Tensor, soft_threshold: Tensor, in_ycbcr: Tensor, cycle_spin: Tensor) -> Tensor:
    """Threshold each channel's Haar details. `cycle_spin` averages over four shifts. The flags have shape (N,)."""
    level_count = max(min(images.shape[2:]).bit_length() - 4, 1)

    def average_over_shifts(cycle_spin: bool, images: Tensor, soft_threshold: Tensor) -> Tensor:
        shifts = [(0, 0), (0, 1), (1, 0), (1, 1)] if cycle_spin else [(0, 0)]
        results = (
            _shrink_details(images.roll((row_shift, column_shift), (2, 3)), soft_threshold, level_count).roll(
                (-row_shift, -column_shift), (2, 3)
            )
            for row_shift, column_shift in shifts
        )
        return torch.stack(list(results)).mean(0)

    def denoise_in_color_space(in_ycbcr: bool, images: Tensor, cycle_spin: Tensor, soft_threshold: Tensor) -> Tensor:
        # Thresholds are proportional to their channel's scale, so the channels need no rescaling to [0, 1].
        if in_ycbcr:
            return ycbcr_to_rgb(apply_per_key(average_over_shifts, cycle_spin, rgb_to_ycbcr(images), soft_threshold))
        return apply_per_key(average_over_shifts, cycle_spin, images, soft_threshold)

    return apply_per_key(denoise_in_color_space, in_ycbcr, images, cycle_spin, soft_threshold)


def estimate_noise(images: Tensor) -> Tensor:
    """Return each channel's noise std (N, C), or NaN if its details are zero (Donoho and Johnstone 1994)."""
    details = images
    for _ in range(2):
        padded_details = torch.cat([details[:, :, :2].flip(2), details, details[:, :, -3:].flip(2)], dim=2)
        details = (padded_details.unfold(2, 4, 2) @ images.new_tensor(DAUBECHIES_HIGH_PASS)).mT
    return _estimate_noise_std(details)


def _estimate_noise_std(diagonal_details: Tensor) -> Tensor:
    rounding_error = 8 * torch.finfo(diagonal_details.dtype).eps
    magnitudes = F.threshold(diagonal_details.abs().flatten(2), rounding_error, torch.nan)
    lower_median, upper_median = magnitudes.nanmedian(2).values, -(-magnitudes).nanmedian(2).values
    return (lower_median + upper_median) / 2 / NORMAL_QUARTILE


def _shrink_details(images: Tensor, soft_threshold: Tensor, level_count: int, variance: Tensor | None = None) -> Tensor:
    batch_size, channels, height, width = images.shape
    basis = images.new_tensor(HAAR_BASIS) / 2
    padded_images = F.pad(images, (0, width % 2, 0, height % 2), mode="replicate")
    subpixels = F.pixel_unshuffle(padded_images, 2).unflatten(1, (channels, 4))
    bands = (basis @ subpixels.flatten(3)).view(subpixels.shape)
    if variance is None:
        variance = broadcast_to_pixels(_estimate_noise_std(bands[:, :, 3]).nan_to_num(0).square())
    if level_count > 1:
        bands[:, :, 0] = _shrink_details(bands[:, :, 0], soft_threshold, level_count - 1, variance)

    details = bands[:, :, 1:].flatten(3)
    threshold = variance / (details.square().mean(3, keepdim=True) - variance).clamp(min=1e-16).sqrt()
    thresholded_details = details - details.clamp(-threshold, threshold) * broadcast_to_pixels(soft_threshold).to(
        images.dtype
    )
    bands[:, :, 1:] = (thresholded_details * details.abs().ge_(threshold)).view_as(bands[:, :, 1:])
    subpixels = (basis @ bands.flatten(3)).view(batch_size, 4 * channels, *bands.shape[3:])
    return F.pixel_shuffle(subpixels, 2)[:, :, :height, :width]
