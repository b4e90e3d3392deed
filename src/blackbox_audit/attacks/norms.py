"""The norms that bound a perturbation. Tensors are batches (N, C, H, W), and each image is treated separately."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from blackbox_audit.errors import AuditError


class Norm(ABC):
    name: str

    @abstractmethod
    def project_onto_ball(self, adversarial_images: Tensor, clean_images: Tensor, eps: float | Tensor) -> Tensor:
        """Project onto the `eps` ball around `clean_images`, then clip to [0, 1]. A tensor `eps` is (N, 1, 1, 1)."""

    @abstractmethod
    def compute_step(self, gradient: Tensor) -> Tensor:
        """Return the steepest-ascent direction of unit norm; zero where `gradient` is zero."""

    @abstractmethod
    def sample_uniform(self, images: Tensor, radius: float, generator: torch.Generator | None = None) -> Tensor:
        """Sample a perturbation for each image, uniformly from the ball of `radius`.

        `generator` is a CPU generator, so that a seed gives the same sample on every device.
        """

    @abstractmethod
    def compute_distance(self, perturbation: Tensor) -> Tensor:
        """Return the norm of each perturbation, with shape (N,)."""

    @abstractmethod
    def compute_pixel_scale(self, image_shape: Sequence[int]) -> float:
        """Return the change of each pixel in a constant perturbation of unit norm."""


class LinfNorm(Norm):
    name = "linf"

    def project_onto_ball(self, adversarial_images: Tensor, clean_images: Tensor, eps: float | Tensor) -> Tensor:
        return adversarial_images.clamp(clean_images - eps, clean_images + eps).clamp_(0, 1)

    def compute_step(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def sample_uniform(self, images: Tensor, radius: float, generator: torch.Generator | None = None) -> Tensor:
        noise = torch.empty(images.shape, dtype=images.dtype).uniform_(-radius, radius, generator=generator)
        return noise.to(images.device)

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).abs().amax(1)

    def compute_pixel_scale(self, image_shape: Sequence[int]) -> float:
        return 1.0


class L2Norm(Norm):
    name = "l2"

    def project_onto_ball(self, adversarial_images: Tensor, clean_images: Tensor, eps: float | Tensor) -> Tensor:
        perturbation = adversarial_images - clean_images
        distance = self.compute_distance(perturbation).view(-1, 1, 1, 1)
        # Clipping moves each pixel toward its clean value, so the result stays inside the ball.
        projection = torch.where(distance > eps, clean_images + perturbation * (eps / distance), adversarial_images)
        return projection.clamp_(0, 1)

    def compute_step(self, gradient: Tensor) -> Tensor:
        min_divisor = torch.finfo(gradient.dtype).tiny
        # Dividing by the largest element first keeps the squares of a tiny gradient from underflowing.
        scaled_gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp_min(min_divisor)
        return scaled_gradient / self.compute_distance(scaled_gradient).view(-1, 1, 1, 1).clamp_min(min_divisor)

    def sample_uniform(self, images: Tensor, radius: float, generator: torch.Generator | None = None) -> Tensor:
        directions = self.compute_step(torch.randn(images.shape, generator=generator))
        radii = radius * torch.rand(len(images), 1, 1, 1, generator=generator) ** (1 / images.shape[1:].numel())
        return (radii * directions).to(images.device, images.dtype)

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return torch.linalg.vector_norm(perturbation.flatten(1), dim=1)

    def compute_pixel_scale(self, image_shape: Sequence[int]) -> float:
        return math.prod(image_shape) ** -0.5


LINF = LinfNorm()
L2 = L2Norm()
NORMS = {norm.name: norm for norm in (LINF, L2)}


def get_norm(name: str) -> Norm:
    if name not in NORMS:
        raise AuditError(f"Unknown norm {name!r}; expected one of {', '.join(NORMS)}")
    return NORMS[name]
