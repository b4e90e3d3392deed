"""Reference implementations of BaRT's transforms for single images, with scikit-image, SciPy and Pillow.

Each function has the name and parameters of the batched transform, and takes one float array (H, W, C). The tests
compare the batched transforms with these, and the benchmark times both.
"""

import io
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy import fft
from skimage import color, exposure, filters, morphology, restoration, transform, util


def apply_reference_transform(name, images, parameters):
    """Apply the transform `name` to each image in a tensor (N, C, H, W), with its row of each parameter."""
    columns = {key: value.numpy() for key, value in parameters.items() if torch.is_tensor(value)}
    results = [
        globals()[name](image, **parameters | {key: column[index] for key, column in columns.items()}).clip(0, 1)
        for index, image in enumerate(np.ascontiguousarray(images.permute(0, 2, 3, 1)))
    ]
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2).to(images.dtype)


def _apply_per_channel(function, image, *parameters):
    return np.dstack([function(*arguments) for arguments in zip(np.moveaxis(image, 2, 0), *parameters, strict=True)])


def _convert_to_uint8(image):
    return (image * 255).round().astype(np.uint8)


def reduce_precision(image, level_count):
    return (image * level_count).round() / level_count


def compress_jpeg(image, quality):
    buffer = io.BytesIO()
    Image.fromarray(_convert_to_uint8(image).squeeze()).save(buffer, "JPEG", quality=int(quality))
    return np.atleast_3d(Image.open(buffer)) / 255


def apply_swirl(image, strength, radius, row, column):
    return transform.swirl(image, (column, row), strength, radius, order=1, mode="constant", clip=False)


def add_noise(image, noise):
    return image + np.moveaxis(noise, 0, 2)


def add_speckle_noise(image, noise):
    return image * (1 + np.moveaxis(noise, 0, 2))


def add_impulse_noise(image, uniform_samples, salt_fraction, pepper_fraction):
    uniform_samples = np.moveaxis(uniform_samples, 0, 2)
    return np.where(uniform_samples < salt_fraction, 1, np.where(uniform_samples >= 1 - pepper_fraction, 0, image))


def add_poisson_noise(image, joint_channels, seed):
    sample_noise = partial(util.random_noise, mode="poisson", rng=seed)
    return sample_noise(image) if joint_channels else _apply_per_channel(sample_noise, image)


def perturb_spectrum(image, keep_fraction, gains):
    def perturb_plane(plane, fraction):
        spectrum = fft.fft2(plane)
        row_slice, column_slice = (
            slice(int(length * fraction), int(length * (1 - fraction))) for length in plane.shape
        )
        spectrum[row_slice] = spectrum[:, column_slice] = 0
        return fft.ifft2(spectrum * gains).real

    return _apply_per_channel(perturb_plane, image, keep_fraction)


def crop_and_resize(image, margins):
    top, bottom, left, right = margins
    return _resize_image(image[top : len(image) - bottom, left : image.shape[1] - right], image.shape)


def carve_seams(image, vertical_count, horizontal_count):
    carved_image = _remove_seams(image, vertical_count)
    return _resize_image(_remove_seams(carved_image.swapaxes(0, 1), horizontal_count).swapaxes(0, 1), image.shape)


def _resize_image(image, shape):
    return transform.resize(image, shape, order=1, mode="constant", clip=False, anti_aliasing=False)


def _remove_seams(image, seam_count):
    """Implemented in NumPy, because scikit-image has removed seam carving."""
    if seam_count == 0:
        return image
    height, _, channels = image.shape
    energy = filters.sobel(color.rgb2gray(image) if channels == 3 else image[:, :, 0])
    energy[[0, -1]] = 0
    for _ in range(seam_count):
        cost = energy.copy()
        cost[:, [0, -1]] = np.inf
        for row in range(1, height):
            previous_costs = cost[row - 1]
            cost[row, 1:-1] += np.minimum(np.minimum(previous_costs[:-2], previous_costs[1:-1]), previous_costs[2:])
        keep_mask = np.ones(energy.shape, bool)
        column = cost[-1].argmin()
        keep_mask[-1, column] = False
        for row in reversed(range(height - 1)):
            column += cost[row, column - 1 : column + 2].argmin() - 1
            keep_mask[row, column] = False
        image, energy = image[keep_mask].reshape(height, -1, channels), energy[keep_mask].reshape(height, -1)
    return image


def shift_hsv(image, offsets):
    return color.hsv2rgb((color.rgb2hsv(image) + offsets).clip(0, 1))


def shift_xyz(image, offsets):
    return color.xyz2rgb((color.rgb2xyz(image) + offsets).clip(0, 1))


def shift_lab(image, offsets):
    return color.lab2rgb((color.rgb2lab(image) + offsets).clip([0, -np.inf, -np.inf], [100, np.inf, np.inf]))


def shift_yuv(image, offsets):
    return color.yuv2rgb((color.rgb2yuv(image) + offsets).clip([0, -np.inf, -np.inf], [1, np.inf, np.inf]))


def equalize_histogram(image, bin_count):
    return _apply_per_channel(partial(exposure.equalize_hist, nbins=int(bin_count)), image)


def equalize_adaptive_histogram(image, value_only, tile_sizes, clip_limit):
    if value_only and image.shape[2] == 3:
        return exposure.equalize_adapthist(image, tile_sizes[0], clip_limit[0])
    return _apply_per_channel(exposure.equalize_adapthist, image, tile_sizes, clip_limit)


def stretch_percentiles(image, joint_channels, low, high):
    def stretch_range(values, low, high):
        return exposure.rescale_intensity(values, tuple(np.percentile(values, (low, high))), (0, 1))

    return (
        stretch_range(image, low[0], high[0]) if joint_channels else _apply_per_channel(stretch_range, image, low, high)
    )


def mix_to_grayscale(image, weights):
    return np.dstack([np.average(image, axis=2, weights=weights)] * 3)


def blend_with_grayscale(image, weights, keep_fraction):
    return keep_fraction * image + (1 - keep_fraction) * mix_to_grayscale(image, weights)


def mix_two_channels(image, weights, excluded_channel):
    result, other_channels = image.copy(), np.arange(3) != excluded_channel
    result[:, :, other_channels] = np.average(
        image[:, :, other_channels], axis=2, weights=weights[other_channels], keepdims=True
    )
    return result


def blend_one_channel(image, weights, channel, blend_fraction):
    result, other_channels = image.copy(), np.arange(3) != channel
    weighted_mean = np.average(image[:, :, other_channels], axis=2, weights=weights[other_channels])
    result[:, :, channel] = blend_fraction * weighted_mean + (1 - blend_fraction) * image[:, :, channel]
    return result


def apply_gaussian_blur(image, sigma):
    return _apply_per_channel(filters.gaussian, image, sigma)


def apply_median_filter(image, radii):
    return _apply_per_channel(filters.rank.median, _convert_to_uint8(image), map(morphology.disk, radii)) / 255


def apply_mean_filter(image, radii):
    return _apply_per_channel(filters.rank.mean, _convert_to_uint8(image), map(morphology.disk, radii)) / 255


def apply_bilateral_filter(image, radii, lower_range, upper_range):
    def filter_plane(plane, radius, lower_range, upper_range):
        return filters.rank.mean_bilateral(plane, morphology.disk(radius), s0=upper_range, s1=lower_range)

    return _apply_per_channel(filter_plane, _convert_to_uint8(image), radii, lower_range, upper_range) / 255


def denoise_total_variation(image, joint_channels, weight):
    if joint_channels and image.shape[2] == 3:
        return restoration.denoise_tv_chambolle(image, weight[0])
    return _apply_per_channel(restoration.denoise_tv_chambolle, image, weight)


def denoise_wavelet(image, soft_threshold, in_ycbcr, cycle_spin):
    denoise = partial(
        restoration.denoise_wavelet, mode="soft" if soft_threshold else "hard", convert2ycbcr=in_ycbcr, channel_axis=2
    )
    return restoration.cycle_spin(image, denoise, max_shifts=int(cycle_spin), workers=1, channel_axis=2)


def denoise_non_local_means(image, joint_channels, patch_size, search_radius, strength):
    def denoise_values(values, patch_size, search_radius, strength):
        axis = 2 if values.ndim == 3 else None
        noise = restoration.estimate_sigma(values, average_sigmas=True, channel_axis=axis)
        return restoration.denoise_nl_means(values, patch_size, search_radius, strength * noise, channel_axis=axis)

    if joint_channels and image.shape[2] == 3:
        return denoise_values(image, patch_size[0], search_radius[0], strength[0])
    return _apply_per_channel(denoise_values, image, patch_size, search_radius, strength)
