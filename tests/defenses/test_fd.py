import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

from blackbox_audit.defenses.fd import distill_features
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.images import to_float_images

QUANTIZATION_TABLE = np.full((8, 8), 70.0)
QUANTIZATION_TABLE[:4, :4] = 40


def distill_with_default_steps(images):
    return distill_features(images, 70, 40, 4)


def create_random_images(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_distillation_matches_scipy():
    images = create_random_images(2, 3, 32, 24)
    expected = images.numpy() * 255
    for image, channel, row, column in np.ndindex(2, 3, 4, 3):
        block = expected[image, channel, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8]
        block[:] = idctn(QUANTIZATION_TABLE * np.round(dctn(block, norm="ortho") / QUANTIZATION_TABLE), norm="ortho")
    np.testing.assert_allclose(distill_with_default_steps(images), (expected / 255).clip(0, 1), atol=1e-9)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 17, 43)])
@pytest.mark.parametrize(("level", "expected_level"), [(103, 105), (102, 100)])
def test_constant_image_rounds_to_nearest_step(shape, level, expected_level):
    torch.testing.assert_close(
        distill_with_default_steps(torch.full((1, *shape), level / 255)), torch.full((1, *shape), expected_level / 255)
    )


@pytest.mark.parametrize(("frequency", "expected_coefficient"), [((4, 0), 0), ((3, 3), 40)])
def test_low_frequencies_use_low_step(frequency, expected_coefficient):
    def build_block(coefficient):
        coefficients = np.zeros((8, 8))
        coefficients[frequency] = coefficient
        return torch.tensor((100 + idctn(coefficients, norm="ortho")) / 255)[None, None]

    torch.testing.assert_close(distill_with_default_steps(build_block(30)), build_block(expected_coefficient))


def test_distillation_is_idempotent_with_bounded_error():
    images = 0.35 + 0.3 * create_random_images(4, 3, 32, 32)
    distilled_images = distill_with_default_steps(images)
    assert 0 < distilled_images.min() < distilled_images.max() < 1
    torch.testing.assert_close(distill_with_default_steps(distilled_images), distilled_images)
    distances = (255 * (distilled_images - images)).unfold(2, 8, 8).unfold(3, 8, 8).flatten(4).norm(dim=4)
    assert 0 < distances.min() < distances.max() <= np.linalg.norm(QUANTIZATION_TABLE) / 2


def test_result_is_independent_of_batch_index():
    results = distill_with_default_steps(create_random_images(3, 1, 28, 28)[[0, 1, 2, 0]])
    torch.testing.assert_close(results[0], results[3])


@pytest.mark.parametrize(("key", "step"), [("high_step", 0), ("low_step", -1)])
def test_config_rejects_non_positive_step(build_config, key, step):
    with pytest.raises(AuditError, match=f"defense.{key}"):
        parse_defense_config(build_config({f"defense.{key}": step}, defense="fd").defense)


def test_diagnostics_report_accuracy_per_step_pair(build_defense, load_small_dataset):
    dataset = load_small_dataset("fmnist")
    expected = {}
    for high_step, low_step in [(70, 40), (80, 80), (30, 20), (30, 25)]:
        defense = build_defense("fd", overrides={"defense.high_step": high_step, "defense.low_step": low_step})
        is_correct = defense(to_float_images(dataset.test_images)) == dataset.test_labels
        expected[f"clean_accuracy_at_steps_{high_step}_{low_step}"] = is_correct.float().mean().item()
    assert build_defense("fd").compute_diagnostics(dataset.test_images, dataset.test_labels) == pytest.approx(expected)
