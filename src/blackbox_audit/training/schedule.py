"""The epoch count and the learning rate as pure functions of the step, so that training resumes exactly."""

import math

from blackbox_audit.config.training import TrainingConfig

_WARMUP_FRACTION = 0.25


def count_epochs(recipe: TrainingConfig, steps_per_epoch: int) -> int:
    return max(recipe.epochs, math.ceil(recipe.min_steps / steps_per_epoch))


def compute_learning_rate(recipe: TrainingConfig, epoch: int, completed_fraction: float) -> float:
    """`completed_fraction` is the completed fraction of all steps, measured at the middle of the current step."""
    match recipe.schedule:
        case "constant":
            return recipe.learning_rate
        case "one_cycle":
            return recipe.learning_rate * min(
                completed_fraction / _WARMUP_FRACTION, (1 - completed_fraction) / (1 - _WARMUP_FRACTION)
            )
        case "exponential":
            return recipe.learning_rate * recipe.final_share**completed_fraction
        case "drops":
            learning_rates = [learning_rate for last_epoch, learning_rate in sorted(recipe.drops) if epoch > last_epoch]
            return learning_rates[-1] if learning_rates else recipe.learning_rate
