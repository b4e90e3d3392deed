"""The attack of Chen et al., "EAD: Elastic-Net Attacks to Deep Neural Networks via Adversarial Examples" (2018)."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import softshrink

from blackbox_audit.attacks.criteria import MarginCriterion
from blackbox_audit.attacks.gradient.search import InnerOptimizer, OptimizerState, binary_search_constant
from blackbox_audit.attacks.validation import validate_minimum
from blackbox_audit.torch_utils.runner import ProgressCallback


def ead(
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
    beta: float = 0.01,
    warm_start: bool = True,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """Like `cw`, but the distance is squared L2 plus `beta` times L1, which favors sparse perturbations."""
    validate_minimum(0, step_size=step_size, beta=beta)
    criterion = MarginCriterion(model, targeted, confidence)
    optimizer = Fista(step_size, beta, steps)
    return binary_search_constant(
        optimizer, criterion, images, labels, search_steps, steps, initial_constant, warm_start, progress
    )


@dataclass(frozen=True)
class Fista(InnerOptimizer):
    step_size: float
    beta: float
    steps: int
    max_stalled_checks = 2

    def create_state(self, images: Tensor) -> OptimizerState:
        return {"image": images, "lookahead": images}

    def update_state(
        self,
        state: OptimizerState,
        iteration: Tensor,
        criterion: MarginCriterion,
        clean_images: Tensor,
        labels: Tensor,
        constant: Tensor,
    ) -> tuple[Tensor, Tensor]:
        perturbation = state["lookahead"] - clean_images
        _, hinge_gradient = criterion.compute_hinge_gradient(state["lookahead"], labels)
        gradient = 2 * perturbation + constant * hinge_gradient
        step_size = self.step_size * (1 - iteration / self.steps).sqrt()
        image = (clean_images + softshrink(perturbation - step_size * gradient, self.beta)).clamp_(0, 1)
        state["lookahead"] = image + iteration / (iteration + 3) * (image - state["image"])
        state["image"] = image
        return image, criterion.compute_margin_loss(image, labels)

    def compute_distance(self, perturbation: Tensor) -> Tensor:
        return (perturbation.square() + self.beta * perturbation.abs()).sum((1, 2, 3), keepdim=True)

    def select_warm_start(
        self, clean_images: Tensor, last_iterate: Tensor, best_example: Tensor, remaining_search_steps: Tensor
    ) -> Tensor:
        # FISTA's sparsest successes occur in its first iterates, so only the last step refines `best_example`.
        return best_example.where(remaining_search_steps == 1, clean_images)

    def compute_min_effective_constant(
        self, criterion: MarginCriterion, clean_images: Tensor, labels: Tensor
    ) -> Tensor:
        # Soft thresholding cancels every update smaller than `beta`.
        _, hinge_gradient = criterion.compute_hinge_gradient(clean_images, labels)
        return self.beta / (self.step_size * hinge_gradient.abs().amax((1, 2, 3), keepdim=True))
