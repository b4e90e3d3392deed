"""The success criterion of C&W and EAD, and its final verification in float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.backends import use_full_float32
from blackbox_audit.torch_utils.gradients import compute_logits

# A success must exceed the logits' relative rounding error, or another batch size could reverse it.
_FLOAT32_ROUNDING_ERROR = 1e-5
_SCALE_FACTORS = 1.5, 1.1, 1.01, 1.001, 1.0
_BISECTION_STEPS = 12


@dataclass(frozen=True)
class MarginCriterion:
    """The label's logit must be `confidence` above (targeted) or below (untargeted) the largest other logit."""

    model: nn.Module
    targeted: bool
    confidence: float

    def compute_margin_loss(self, images: Tensor, labels: Tensor, approximate: bool = True) -> Tensor:
        """Return the required margin minus the actual one, with shape (N, 1, 1, 1). Negative means success."""
        logits = compute_logits(self.model, images, approximate)
        label_logit = logits.gather(1, labels[:, None]).squeeze(1)
        max_other_logit = logits.scatter(1, labels[:, None], -math.inf).amax(1)
        required_margin = self.confidence + _get_rounding_error(images.device) * (1 + label_logit.detach().abs())
        negative_margin = max_other_logit - label_logit if self.targeted else label_logit - max_other_logit
        return (negative_margin + required_margin).view(-1, 1, 1, 1)

    def compute_hinge_gradient(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin loss, and the gradient of its positive part."""
        images = images.detach().requires_grad_()
        margin_loss = self.compute_margin_loss(images, labels)
        return margin_loss.detach(), torch.autograd.grad(margin_loss.relu().sum(), images)[0]

    def verify_in_float32(
        self, candidates: Tensor, clean_images: Tensor, labels: Tensor, min_scale: float, output_dtype: torch.dtype
    ) -> Tensor:
        """Evaluate `candidates` without autocast, TF32 or approximation, and return `clean_images` where they fail.

        The search may have used less precision, so each perturbation is rescaled, by at least `min_scale`, to end just
        past the decision boundary after rounding to `output_dtype`.
        """

        def scale_perturbation(scale: Tensor) -> Tensor:
            return clean_images.lerp(candidates, scale).clamp_(0, 1).to(output_dtype).to(clean_images.dtype)

        def is_adversarial(scale: Tensor) -> Tensor:
            return self.compute_margin_loss(scale_perturbation(scale), labels, approximate=False) < 0

        lower_scale = clean_images.new_full((len(clean_images), 1, 1, 1), min_scale)
        upper_scale = torch.zeros_like(lower_scale)
        with use_full_float32(clean_images.device):
            for factor in _SCALE_FACTORS:
                scale = torch.full_like(upper_scale, factor)
                upper_scale = scale.where(is_adversarial(scale), upper_scale)
            is_verified = upper_scale > 0
            for _ in range(_BISECTION_STEPS):
                midpoint = (lower_scale + upper_scale) / 2
                is_success = is_adversarial(midpoint)
                lower_scale = lower_scale.where(is_success, midpoint)
                upper_scale = midpoint.where(is_success, upper_scale)
        return scale_perturbation(upper_scale).where(is_verified, clean_images)


def _get_rounding_error(device: torch.device) -> float:
    if torch.is_autocast_enabled(device.type):
        return torch.finfo(torch.get_autocast_dtype(device.type)).eps
    return _FLOAT32_ROUNDING_ERROR
