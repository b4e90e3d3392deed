"""A Bayesian estimate of the decision boundary's normal from hard labels.

Near a boundary point, the label of a probe u is the sign of w . u, where w is the normal. With a Gaussian prior on w,
assumed density filtering turns each such bit into a closed-form update. The covariance is diagonal in the DCT basis.
Its update does not depend on the label, so all images share one covariance and one probe in each iteration.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from blackbox_audit.torch_utils.dct import build_dct_matrix
from blackbox_audit.torch_utils.sampling import sample_signs

_LABEL_NOISE_RATIO = 0.3  # variance of the margin due to curvature and rounding, relative to that due to the probe
_VARIANCE_RECOVERY_RATE = 0.001  # per iteration, because the normal changes as the boundary point moves
_SPECTRUM_EXPONENT = 1.25  # A surrogate's gradient has a flatter spectrum than the defense's, due to its own noise.
_SIGN_VARIANCE = 2 / math.pi  # the fraction of a Gaussian's variance that its sign explains


class Probe(NamedTuple):
    direction: Tensor  # with a root mean square of 1
    gain: Tensor  # the update of the mean normal after a success; its negative applies after a failure


class CosineBasis:
    """The orthonormal DCT-II along channels, height and width. Along channels it separates luminance from chroma."""

    def __init__(self, image: Tensor) -> None:
        self._matrices = [build_dct_matrix(size).to(image) for size in image.shape]

    def compute_coefficients(self, images: Tensor) -> Tensor:
        return _multiply_axes(images, self._matrices)

    def reconstruct_images(self, coefficients: Tensor) -> Tensor:
        return _multiply_axes(coefficients, [matrix.T for matrix in self._matrices])


class NormalFilter:
    """The covariance of normals whose elements have a mean square of 1, of which `unexplained_variance` is unknown."""

    def __init__(self, basis: CosineBasis, spectrum: Tensor, unexplained_variance: float) -> None:
        self._basis = basis
        self._prior_variances = spectrum * (unexplained_variance / spectrum.mean())
        self._variances = self._prior_variances

    def sample_probe(self) -> Probe:
        """Sample a probe that is concentrated on the most uncertain coefficients, and account for its label."""
        variances = self._variances
        coefficients = variances * sample_signs(variances) / variances.square().mean().sqrt()
        margin_variance = (variances * coefficients.square()).sum() * (1 + _LABEL_NOISE_RATIO)
        gain = variances * coefficients * (_SIGN_VARIANCE / margin_variance).sqrt()
        self._variances = (variances - gain.square()).lerp(self._prior_variances, _VARIANCE_RECOVERY_RATE)
        return Probe(*self._basis.reconstruct_images(torch.stack([coefficients, gain])))


def estimate_spectrum(basis: CosineBasis, gradients: Tensor) -> Tensor:
    """Return the prior variance of each coefficient, up to a factor, from surrogate `gradients` of equal norm."""
    power = basis.compute_coefficients(gradients).square().mean(0)
    # Averaging over adjacent frequencies compensates for a small sample.
    power = torch.nn.functional.avg_pool2d(power, 3, stride=1, padding=1, count_include_pad=False)
    return (power / power.mean().clamp_min(torch.finfo(power.dtype).tiny)) ** _SPECTRUM_EXPONENT + 1e-6


def build_default_spectrum(image: Tensor) -> Tensor:
    """Return a low-pass spectrum, for an attack without surrogates."""
    row_indices, column_indices = (torch.arange(size).to(image) for size in image.shape[1:])
    squared_frequencies = row_indices[:, None].square() + column_indices.square()
    return (1 / (1 + squared_frequencies / 16**2) ** 2).expand_as(image)


def _multiply_axes(images: Tensor, matrices: list[Tensor]) -> Tensor:
    channel_matrix, row_matrix, column_matrix = matrices
    with torch.autocast(images.device.type, enabled=False):
        return torch.einsum("dc,nchw->ndhw", channel_matrix, row_matrix @ images @ column_matrix.T)
