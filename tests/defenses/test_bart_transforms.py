"""Compares each batched transform with scikit-image, SciPy or Pillow, in float64."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from benchmarks.bart_reference import apply_reference_transform
from blackbox_audit.defenses.bart_transforms import compression, noise, seams
from blackbox_audit.defenses.bart_transforms.groups import CONTRAST, get_groups
from blackbox_audit.defenses.bart_transforms.sampler import ParameterSampler

# (N, C, H, W). The batches of small images are large enough to sample both values of every Boolean parameter.
SHAPES = [(12, 3, 32, 32), (6, 1, 28, 28), (4, 3, 16, 21), (2, 3, 67, 48), (1, 1, 224, 224), (1, 3, 17, 224)]
MAX_ERROR_TOLERANCE = {
    "apply_median_filter": 1e-12,
    "apply_mean_filter": 1e-12,
    "apply_bilateral_filter": 1e-12,
    "denoise_non_local_means": 0.005,
}
MEAN_ERROR_TOLERANCE = {"compress_jpeg": 2 / 255, "equalize_adaptive_histogram": 0.04}


def create_textured_images(shape):
    generator = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(generator.normal(size=shape), (0, 1, 2, 2))
    return torch.from_numpy(
        0.5 + 0.45 * np.tanh(texture / texture.std() / 2) + generator.normal(0, 0.015, shape)
    ).clamp(0, 1)


def list_transforms(channels):
    return [transform for group in get_groups(channels) for transform in group.transforms]


@pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB")
@pytest.mark.parametrize(
    ("shape", "transform"),
    [
        pytest.param(shape, transform, id=f"{transform.apply.__name__}-{'x'.join(map(str, shape[1:]))}")
        for shape in SHAPES
        for transform in list_transforms(shape[1])
        if transform.apply is not noise.add_poisson_noise
    ],
)
def test_transform_matches_reference(shape, transform):
    name, images = transform.apply.__name__, create_textured_images(shape)
    parameters = transform.sample_parameters(ParameterSampler(images, torch.Generator().manual_seed(0)))
    result = transform.apply(images, **parameters).clamp(0, 1)
    assert torch.equal(images, create_textured_images(shape))
    assert result.shape == shape

    error = (result - apply_reference_transform(name, images, parameters)).abs()
    if name in MEAN_ERROR_TOLERANCE:
        assert error.mean() < MEAN_ERROR_TOLERANCE[name]
    else:
        assert error.max() < MAX_ERROR_TOLERANCE.get(name, 1e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_clahe_without_clipping_matches_scikit_image(shape):
    images, transform = create_textured_images(shape), CONTRAST.transforms[1]
    parameters = transform.sample_parameters(ParameterSampler(images, torch.Generator().manual_seed(0))) | {
        "clip_limit": torch.ones(shape[:2])
    }
    error = transform.apply(images, **parameters) - apply_reference_transform(
        "equalize_adaptive_histogram", images, parameters
    )
    assert error.abs().mean() < 0.01


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("quality", [55, 75, 95])
def test_jpeg_matches_pillow(quality, channels):
    images, qualities = create_textured_images((4, channels, 28, 32)), torch.full((4,), quality)
    result = compression.compress_jpeg(images, qualities)
    error = (result - apply_reference_transform("compress_jpeg", images, {"quality": qualities})).abs().mean()
    assert error < min(2 / 255, (result - images).abs().mean() / 2)


@pytest.mark.parametrize(("joint_channels", "photon_count"), [(True, 64), (False, 32)])
def test_poisson_variance_depends_on_distinct_value_count(joint_channels, photon_count):
    images = torch.linspace(0.2, 0.6, 60).view(1, 3, 1, 20).repeat(50, 1, 20, 1)  # 20 values in each channel.
    noisy_images = noise.add_poisson_noise(images, torch.full((50,), joint_channels), seed=0)
    assert torch.equal(noisy_images * photon_count, (noisy_images * photon_count).round())
    assert (noisy_images - images).mean() == pytest.approx(0, abs=0.002)
    assert (noisy_images - images).var() == pytest.approx(0.4 / photon_count, rel=0.03)


def test_perturb_spectrum_at_extreme_keep_fractions():
    images = create_textured_images((2, 3, 28, 33))
    result = noise.perturb_spectrum(images, torch.tensor([[0.6] * 3, [0.02] * 3]), torch.ones(2, 28, 33))
    torch.testing.assert_close(result[0], images[0])
    assert result[1].mean((1, 2)).abs().max() < 1e-12


def test_find_minimum_seam_returns_zero_energy_path():
    generator = torch.Generator().manual_seed(0)
    paths = (8 + torch.randint(-1, 2, (5, 24), generator=generator).cumsum(1)).clamp(1, 14)
    energy = (0.1 + torch.rand(5, 24, 16, generator=generator)).scatter(2, paths[:, :, None], 0)
    assert torch.equal(seams.find_minimum_seam(energy.permute(1, 2, 0)).T, paths)


@pytest.mark.cuda
@pytest.mark.parametrize("transform", list_transforms(3), ids=lambda transform: transform.apply.__name__)
def test_transform_on_cuda_matches_cpu(transform):
    images = create_textured_images(SHAPES[0])
    expected, result = (transform(images.to(device), torch.Generator().manual_seed(0)) for device in ("cpu", "cuda"))
    assert (result.cpu() - expected).abs().mean() < 1e-3
