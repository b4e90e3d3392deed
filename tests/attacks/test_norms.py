import numpy as np
import pytest
import torch
from scipy.stats import kstest

from blackbox_audit import AuditError
from blackbox_audit.attacks.norms import L2, LINF, get_norm


def build_batch(*rows):
    return torch.tensor(rows, dtype=torch.float32).view(len(rows), 1, 1, -1)


@pytest.mark.parametrize(("name", "expected"), [("linf", [0.6, 0.4]), ("l2", [0.56, 0.42])])
def test_project_uses_a_per_image_eps_and_clips_to_the_pixel_range(name, expected):
    clean_images = build_batch([0.5, 0.5], [0.5, 0.5], [0.9, 0.5], [0.5, 0.5])
    adversarial_images = build_batch([0.8, 0.1], [0.8, 0.1], [1.2, 0.5], [0.5, 0.5])
    projected_images = get_norm(name).project_onto_ball(
        adversarial_images, clean_images, torch.tensor([0.1, 1, 0.2, 0]).view(-1, 1, 1, 1)
    )
    torch.testing.assert_close(projected_images, build_batch(expected, [0.8, 0.1], [1, 0.5], [0.5, 0.5]))


@pytest.mark.parametrize("norm", [LINF, L2], ids=["linf", "l2"])
def test_constant_perturbation_at_the_pixel_scale_has_unit_norm(norm):
    perturbation = torch.full((1, 3, 5, 7), norm.compute_pixel_scale((3, 5, 7)))
    assert norm.compute_distance(perturbation).item() == pytest.approx(1)


@pytest.mark.parametrize("scale", [1, 1e-30])
@pytest.mark.parametrize(("norm", "expected"), [(LINF, [1, -1]), (L2, [0.6, -0.8])], ids=["linf", "l2"])
def test_step_has_unit_norm_at_any_gradient_scale_and_is_zero_for_zero_gradient(norm, expected, scale):
    torch.testing.assert_close(norm.compute_step(scale * build_batch([3, -4], [0, 0])), build_batch(expected, [0, 0]))


@pytest.mark.parametrize(("norm", "order"), [(LINF, np.inf), (L2, 2)], ids=["linf", "l2"])
def test_samples_are_uniform_in_the_ball(norm, order):
    """In d dimensions, (distance / radius) ** d of a uniform sample is uniform on [0, 1]."""
    samples = norm.sample_uniform(torch.empty(2000, 1, 2, 2), 0.3, torch.Generator().manual_seed(0))
    distances = np.linalg.norm(samples.flatten(1).numpy(), order, axis=1)
    np.testing.assert_allclose(norm.compute_distance(samples).numpy(), distances, rtol=1e-5)
    assert kstest((distances / 0.3) ** 4, "uniform").pvalue > 0.01
    assert samples.mean(0).abs().max() < 0.02


def test_get_norm_rejects_an_unknown_name():
    with pytest.raises(AuditError, match="Unknown norm 'l1'; expected one of linf, l2"):
        get_norm("l1")
