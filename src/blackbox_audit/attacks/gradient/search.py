"""The binary search of C&W and EAD: minimize distance + c * hinge, and find each image's smallest successful c.

Images progress independently: each advances to its next c when its own loss stalls, and leaves the batch after its
last. Per-image scalars have shape (N, 1, 1, 1), so that they broadcast over the pixels.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from blackbox_audit.attacks.criteria import MarginCriterion
from blackbox_audit.attacks.validation import validate_inputs, validate_minimum
from blackbox_audit.torch_utils.runner import ProgressCallback, run_in_batches

OptimizerState = dict[str, Tensor]
"""An optimizer's variables, each with one row per image."""


class InnerOptimizer(ABC):
    """Minimizes distance + c * hinge for a fixed c."""

    max_stalled_checks: int
    """The number of consecutive checks without progress that ends a warm-started search step."""

    @abstractmethod
    def create_state(self, images: Tensor) -> OptimizerState:
        """Return the initial state for the starting point `images`."""

    @abstractmethod
    def update_state(
        self,
        state: OptimizerState,
        iteration: Tensor,
        criterion: MarginCriterion,
        clean_images: Tensor,
        labels: Tensor,
        constant: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Update `state`, and return the images that this step evaluated and their margin loss."""

    @abstractmethod
    def compute_distance(self, perturbation: Tensor) -> Tensor:
        """Return the distance term of the objective for each image."""

    @abstractmethod
    def select_warm_start(
        self, clean_images: Tensor, last_iterate: Tensor, best_example: Tensor, remaining_search_steps: Tensor
    ) -> Tensor:
        """Select the next start from `last_iterate` and `best_example` (`clean_images` if there is no success)."""

    def compute_min_effective_constant(
        self, criterion: MarginCriterion, clean_images: Tensor, labels: Tensor
    ) -> Tensor | float:
        """Return the c below which the iterate stays at `clean_images`."""
        return 0.0


@dataclass(frozen=True)
class _Schedule:
    search_steps: int
    steps: int
    warm_start: bool
    check_interval: int
    progress_ratio: float
    max_stalled_checks: int


def binary_search_constant(
    optimizer: InnerOptimizer,
    criterion: MarginCriterion,
    images: Tensor,
    labels: Tensor,
    search_steps: int,
    steps: int,
    initial_constant: float,
    warm_start: bool,
    progress: ProgressCallback | None,
) -> Tensor:
    """Return the closest adversarial example found for each image, or the image itself if there is none."""
    validate_inputs(images, labels)
    validate_minimum(1, search_steps=search_steps, steps=steps)
    validate_minimum(0, initial_constant=initial_constant, confidence=criterion.confidence)
    check_interval, progress_ratio, max_stalled_checks = (
        (10, 0.998, optimizer.max_stalled_checks) if warm_start else (max(2, steps // 10), 0.9999, 1)
    )
    schedule = _Schedule(
        search_steps, steps, warm_start, min(check_interval, steps), progress_ratio, max_stalled_checks
    )

    def search_batch(clean_images: Tensor, labels: Tensor) -> Tensor:
        best_examples = clean_images.clone()
        search_state = _BinarySearchState(optimizer, criterion, schedule, clean_images, labels.long(), initial_constant)
        while len(search_state.indices):
            for _ in range(schedule.check_interval):
                search_state.run_iteration()
            search_state.check_progress()
            best_examples[search_state.indices] = search_state.best_example
            search_state.drop_finished_searches()
        return best_examples

    def verify_batch(clean_images: Tensor, labels: Tensor, candidates: Tensor) -> Tensor:
        # Autocast's rounding margin would act as a confidence, so a cold search's perturbations are then shrunk too.
        min_scale = 0.0 if warm_start or torch.is_autocast_enabled(clean_images.device.type) else 1.0
        return criterion.verify_in_float32(candidates, clean_images, labels.long(), min_scale, images.dtype)

    model = criterion.model
    candidates = run_in_batches(
        search_batch,
        model,
        images.to(torch.promote_types(images.dtype, torch.float32)),
        labels,
        progress=progress,
        concurrent=True,
        gradients_per_image=search_steps * steps,
    )
    # Success is decided on the original model, never on an optimized copy.
    return run_in_batches(verify_batch, model, images, labels, candidates, gradients_per_image=0)


class _BinarySearchState:
    """The unfinished searches of a batch. Every tensor has one row per search, and none is modified in place."""

    def __init__(
        self,
        optimizer: InnerOptimizer,
        criterion: MarginCriterion,
        schedule: _Schedule,
        clean_images: Tensor,
        labels: Tensor,
        constant: float,
    ) -> None:
        self.optimizer, self.criterion, self.schedule = optimizer, criterion, schedule
        self.indices = torch.arange(len(clean_images), device=clean_images.device)
        self.clean_images, self.labels = clean_images, labels
        zero = clean_images.new_zeros(len(clean_images), 1, 1, 1)
        self.best_example, self.best_distance = clean_images, zero + math.inf
        self.constant, self.lower_bound, self.upper_bound = zero + constant, zero, zero + math.inf
        self.remaining_search_steps = zero + schedule.search_steps
        # The remaining attributes describe the current search step.
        self.optimizer_state, self.last_iterate = optimizer.create_state(clean_images), clean_images
        self.iteration, self.stalled_check_count, self.has_succeeded = zero, zero, zero.bool()
        self.min_loss = self.reference_loss = zero + math.inf

        min_effective_constant = optimizer.compute_min_effective_constant(criterion, clean_images, labels)
        for _ in range(schedule.search_steps - 1):  # skip the search steps that cannot change the image
            self._advance_search_step(self.constant < min_effective_constant)

    def run_iteration(self) -> None:
        """Run one iteration, without synchronizing with the device."""
        self.last_iterate, margin_loss = self.optimizer.update_state(
            self.optimizer_state, self.iteration, self.criterion, self.clean_images, self.labels, self.constant
        )
        distance = self.optimizer.compute_distance(self.last_iterate - self.clean_images)
        is_adversarial = margin_loss < 0
        has_smaller_distance = is_adversarial & (distance < self.best_distance)
        self.best_example = self.last_iterate.where(has_smaller_distance, self.best_example)
        self.best_distance = distance.where(has_smaller_distance, self.best_distance)
        self.has_succeeded = self.has_succeeded | is_adversarial

        loss, is_first_iteration = distance + self.constant * margin_loss.relu(), self.iteration == 0
        self.min_loss = loss.where(is_first_iteration, loss.minimum(self.min_loss))
        self.reference_loss = loss.where(is_first_iteration, self.reference_loss)
        self.iteration = self.iteration + 1

    def check_progress(self) -> None:
        """End the search steps that have stalled, have reached the iteration limit, or remain at the clean image."""
        schedule = self.schedule
        has_improved = self.min_loss < schedule.progress_ratio * self.reference_loss
        self.reference_loss = self.min_loss.where(has_improved, self.reference_loss)
        self.stalled_check_count = (self.stalled_check_count + 1).masked_fill(has_improved, 0)
        has_stalled = self.stalled_check_count >= schedule.max_stalled_checks
        is_unperturbed = ~has_improved & (self.last_iterate == self.clean_images).all((1, 2, 3), keepdim=True)
        is_at_iteration_limit = self.iteration + schedule.check_interval > schedule.steps
        self._advance_search_step(has_stalled | is_at_iteration_limit | is_unperturbed)

    def _advance_search_step(self, has_ended: Tensor) -> None:
        """Where `has_ended`, multiply c by 10 before the first success, and bisect it afterwards."""
        self.lower_bound = self.constant.where(has_ended & ~self.has_succeeded, self.lower_bound)
        self.upper_bound = self.constant.where(has_ended & self.has_succeeded, self.upper_bound)
        constant = torch.where(self.upper_bound.isinf(), self.constant * 10, (self.lower_bound + self.upper_bound) / 2)
        self.constant = constant.where(has_ended, self.constant)
        self.remaining_search_steps = self.remaining_search_steps - has_ended.int()

        start = self.clean_images
        if self.schedule.warm_start:
            start = self.optimizer.select_warm_start(
                self.clean_images, self.last_iterate, self.best_example, self.remaining_search_steps
            )
        self.optimizer_state = {
            name: initial_value.where(has_ended, self.optimizer_state[name])
            for name, initial_value in self.optimizer.create_state(start).items()
        }
        self.iteration = self.iteration.masked_fill(has_ended, 0)
        self.stalled_check_count = self.stalled_check_count.masked_fill(has_ended, 0)
        self.has_succeeded = self.has_succeeded & ~has_ended

    def drop_finished_searches(self) -> None:
        active_indices = self.remaining_search_steps.flatten().nonzero().flatten()
        if len(active_indices) < len(self.indices):
            self.optimizer_state = {name: value[active_indices] for name, value in self.optimizer_state.items()}
            tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
            vars(self).update({name: value[active_indices] for name, value in tensors.items()})
