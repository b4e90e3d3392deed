import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit.attacks.norms import LINF, get_norm
from blackbox_audit.attacks.quantization import is_8_bit, quantize_images, quantize_within_eps, sample_dither_thresholds
from blackbox_audit.torch_utils.images import to_float_images

LEVELS = torch.arange(256).view(1, 1, 16, 16) / 255


@settings(derandomize=True, max_examples=50, deadline=None)
@given(seed=st.integers(0, 1000), eps=st.floats(0, 1), noise_scale=st.floats(0, 1))
@pytest.mark.parametrize("norm_name", ["linf", "l2"])
def test_result_is_8_bit_within_eps_and_idempotent(norm_name, seed, eps, noise_scale):
    generator, norm = torch.Generator().manual_seed(seed), get_norm(norm_name)
    clean_images = torch.randint(256, (4, 3, 5, 5), generator=generator) / 255
    adversarial_images = norm.project_onto_ball(
        clean_images + noise_scale * torch.randn(clean_images.shape, generator=generator), clean_images, eps
    )
    result = quantize_within_eps(adversarial_images, clean_images, eps, norm)
    assert torch.equal((result * 255).round().to(torch.uint8) / 255, result)
    assert norm.compute_distance(result - clean_images).max() <= eps + 1e-6
    assert ((result - clean_images) * (adversarial_images - clean_images) >= 0).all()
    assert torch.equal(quantize_within_eps(result, clean_images, eps, norm), result)
    is_rounding_safe = norm.compute_distance((adversarial_images * 255 + 0.5).floor() / 255 - clean_images) < eps
    assert ((result - adversarial_images)[is_rounding_safe].abs() <= 0.5 / 255 + 1e-6).all()


@pytest.mark.parametrize(("eps_levels", "expected_levels"), [(8, 8), (8.4, 8), (8.9, 8), (0.9, 0)])
def test_sign_perturbation_keeps_the_largest_level_within_eps(eps_levels, expected_levels):
    clean_images, eps = LEVELS[..., 1:15, :], eps_levels / 255
    for sign in (-1, 1):
        levels = (quantize_within_eps(clean_images + sign * eps, clean_images, eps, LINF) - clean_images) * 255
        assert levels.round().unique().tolist() == [sign * expected_levels]


def test_dithering_is_unbiased_and_keeps_8_bit_pixels():
    torch.manual_seed(0)
    images = LEVELS.expand(100, -1, -1, -1)
    thresholds = sample_dither_thresholds(images)
    assert torch.equal(quantize_images(images, thresholds), images)
    assert quantize_images(torch.full_like(images, 7.3 / 255), thresholds).mean() * 255 == pytest.approx(7.3, abs=0.02)
    assert is_8_bit(LEVELS)
    assert not is_8_bit(LEVELS * 255 / 256)


@pytest.mark.cuda
def test_8_bit_levels_have_the_same_float_values_on_cuda_and_on_the_cpu():
    levels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    assert torch.equal(to_float_images(levels.cuda()).cpu(), levels / 255)
    assert is_8_bit((levels / 255).cuda())
