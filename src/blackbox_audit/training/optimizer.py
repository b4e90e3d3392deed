"""The optimizer of a training recipe."""

from typing import Any

import torch
from torch import nn

from blackbox_audit.config.training import TrainingConfig


def build_optimizer(network: nn.Module, recipe: TrainingConfig) -> torch.optim.Optimizer:
    learning_rate, betas = recipe.learning_rate, (recipe.momentum, 0.999)
    match recipe.optimizer:
        case "sgd":
            groups = _build_parameter_groups(network, recipe)
            return torch.optim.SGD(groups, learning_rate, momentum=recipe.momentum, fused=True)
        case "adam":
            return torch.optim.Adam(_build_parameter_groups(network, recipe), learning_rate, betas, fused=True)
        case "adamw":
            weight_decay = recipe.weight_penalty
            return torch.optim.AdamW(network.parameters(), learning_rate, betas, weight_decay=weight_decay, fused=True)


def _build_parameter_groups(network: nn.Module, recipe: TrainingConfig) -> list[dict[str, Any]]:
    layer_types = (nn.Conv2d, nn.Linear) if recipe.penalise_dense else (nn.Conv2d,)
    penalized_weights = [layer.weight for layer in network.modules() if isinstance(layer, layer_types)]
    unpenalized_parameters = [
        parameter for parameter in network.parameters() if not any(parameter is weight for weight in penalized_weights)
    ]
    # The penalty a * ||w||^2 has the gradient 2 * a * w.
    return [
        {"params": penalized_weights, "weight_decay": 2 * recipe.weight_penalty},
        {"params": unpenalized_parameters},
    ]
