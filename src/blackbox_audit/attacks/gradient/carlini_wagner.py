"""The L2 attack of Carlini and Wagner, "Towards Evaluating the Robustness of Neural Networks" (2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blackbox_audit.attacks.criteria import MarginCriterion
from blackbox_audit.attacks.gradient.search import InnerOptimizer, OptimizerState, binary_search_constant
from blackbox_audit.attacks.validation import validate_minimum
from blackbox_audit.torch_utils.runner import ProgressCallback


def cw(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    search_steps: int = 9,
    steps: int = 1000,
    *,
    targeted: bool = False,
    initial_constant: float = 1e-3,
    step_size: float = 0.01,
    confidence: float = 0.0,
    warm_start: bool = True,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """Return the L2-closest adversarial example with a logit margin of `confidence`, or the clean image on failure.

    Each search step continues from the previous iterate and ends when its loss stalls. With `warm_start=False` it
    restarts from the clean image and checks its progress after each tenth of `steps`, as in the original.
    """
    validate_minimum(0, step_size=step_size)
    criterion = MarginCriterion(model, targeted, confidence)
    optimizer = AdamInTanhSpace(step_size)
    return binary_search_constant(
        optimizer, criterion, images, labels, search_steps, steps, initial_constant, warm_start, progress
    )


@dataclass(frozen=True)
class AdamInTanhSpace(InnerOptimizer):
    step_size: float
    max_stalled_checks = 3

    def create_state(self, images: Tensor) -> OptimizerState:
        tanh_variable = torch.atanh((2 * images - 1) * 0.999999)
        return {
            "tanh_variable": tanh_variable,
            "first_moment": torch.zeros_like(tanh_variable),
            "second_moment": torch.zeros_like(tanh_variable),
        }

    def update_state(
        self,
        state: OptimizerState,
        iteration: Tensor,
        criterion: MarginCriterion,
        clean_images: Tensor,
        labels: Tensor,
        constant: Tensor,
    ) -> tuple[Tensor, Tensor]:
        tanh = state["tanh_variable"].tanh()
        images = (tanh + 1) / 2
        margin_loss, hinge_gradient = criterion.compute_hinge_gradient(images, labels)
        gradient = (2 * (images - clean_images) + constant * hinge_gradient) * (1 - tanh**2) / 2
        first_moment = state["first_moment"].lerp_(gradient, 0.1) / (1 - 0.9 ** (iteration + 1))
        second_moment = state["second_moment"].lerp_(gradient**2, 0.001) / (1 - 0.999 ** (iteration + 1))
        state["tanh_variable"] -= self.step_size * first_moment / (second_moment.sqrt() + 1e-8)
        return images, margin_loss

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return perturbation.square().sum((1, 2, 3), keepdim=True)

    def select_warm_start(
        self, clean_images: Tensor, last_iterate: Tensor, best_example: Tensor, remaining_search_steps: Tensor
    ) -> Tensor:
        # Consecutive constants have nearby minima.
        return last_iterate
