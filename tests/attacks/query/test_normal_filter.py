import pytest
import torch
from scipy.fft import dctn
from torch.nn.functional import cosine_similarity

from blackbox_audit.attacks.query.normal_filter import CosineBasis, NormalFilter, estimate_spectrum


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 5, 8)])
def test_cosine_basis_matches_scipy(shape):
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    basis, expected = CosineBasis(images[0]), torch.from_numpy(dctn(images.numpy(), axes=(1, 2, 3), norm="ortho"))
    torch.testing.assert_close(basis.compute_coefficients(images), expected)
    torch.testing.assert_close(basis.reconstruct_images(expected), images)


def measure_alignment(normal, spectrum, query_count):
    """Return the cosine similarity between `normal` and its estimate from the signs of `query_count` probes."""
    normal_filter, estimate = NormalFilter(CosineBasis(normal), spectrum, 1.0), torch.zeros_like(normal)
    for _ in range(query_count):
        probe = normal_filter.sample_probe()
        # As in the attack, the probe's predicted effect is canceled.
        estimate += ((normal - estimate) * probe.direction).sum().sign() * probe.gain
    return cosine_similarity(estimate.flatten(), normal.flatten(), 0)


def test_estimate_converges_to_the_normal():
    torch.manual_seed(0)
    normal = torch.randn(1, 8, 8)
    alignments = [measure_alignment(normal, torch.ones_like(normal), query_count) for query_count in (20, 500)]
    assert alignments[0] < 0.8 < 0.95 < alignments[1]


def test_spectrum_of_similar_gradients_accelerates_convergence():
    torch.manual_seed(0)
    normals = torch.nn.functional.interpolate(torch.randn(33, 1, 4, 4), (16, 16), mode="bilinear")
    normals /= normals.square().mean((1, 2, 3), keepdim=True).sqrt()
    spectrum = estimate_spectrum(CosineBasis(normals[0]), normals[1:])
    flat_alignment = measure_alignment(normals[0], torch.ones_like(spectrum), 60)
    assert measure_alignment(normals[0], spectrum, 60) > flat_alignment + 0.2
