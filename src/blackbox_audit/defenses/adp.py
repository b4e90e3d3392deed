"""ADP (Pang et al., 2019): an ensemble trained for diversity among its members' non-maximal predictions."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import ArgmaxDefense
from blackbox_audit.defenses.build_context import DefenseBuildContext, train_on_dataset
from blackbox_audit.errors import AuditError
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model


class Config(BaseConfig):
    members: int = Field(ge=2)
    alpha: NonNegativeFloat
    beta: NonNegativeFloat
    ridge: PositiveFloat
    recipe: TrainingConfig


class AdpEnsemble(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        """Return the logarithm of the members' mean class probabilities, with shape (N, classes)."""
        return self.compute_member_logits(images).log_softmax(2).logsumexp(1) - math.log(len(self))

    def compute_member_logits(self, images: Tensor) -> Tensor:
        """Return float32 logits of shape (N, members, classes)."""
        return torch.stack([member(images) for member in self], 1).float()


def compute_adp_loss(logits: Tensor, labels: Tensor, config: Config) -> Tensor:
    """Return the summed cross-entropies - `alpha` * ensemble entropy - `beta` * log ensemble diversity."""
    log_probabilities = logits.log_softmax(2)
    is_true_class = labels[:, None, None] == torch.arange(logits.shape[2], device=labels.device)
    cross_entropies = -(log_probabilities * is_true_class).sum((1, 2))
    mean_probabilities = log_probabilities.exp().mean(1)
    entropy = -(mean_probabilities * (mean_probabilities + 1e-20).log()).sum(1)
    # A softmax over the incorrect classes is proportional to their probabilities, and cannot underflow to zero.
    non_maximal_probabilities = normalize(logits.masked_fill(is_true_class, -torch.inf).softmax(2), dim=2)
    log_diversity = compute_gram_log_determinant(non_maximal_probabilities, config.ridge)
    return (cross_entropies - config.alpha * entropy - config.beta * log_diversity).mean()


def compute_gram_log_determinant(vectors: Tensor, ridge: float) -> Tensor:
    """Return ln det(V Vᵀ + ridge I) for each matrix V in the batch `vectors`.

    Runs Gram-Schmidt on the rows of [V, sqrt(ridge) I]. Forming V Vᵀ in float32 would round `ridge` away.
    """
    batch_size, row_count, _ = vectors.shape
    identity = torch.eye(row_count, dtype=vectors.dtype, device=vectors.device).expand(batch_size, -1, -1)
    rows, squared_norms = torch.cat([vectors, ridge**0.5 * identity], 2), []
    for _ in range(row_count):
        first_row, rows = rows[:, :1], rows[:, 1:]
        squared_norms.append(first_row.square().sum(2, keepdim=True))
        rows = rows - first_row * (rows * first_row).sum(2, keepdim=True) / squared_norms[-1]
    return torch.cat(squared_norms, 1).log().sum((1, 2))


def validate_dataset(config: Config, image_shape: Sequence[int], num_classes: int) -> None:
    if num_classes <= config.members:
        hint = f"Set defense.members={num_classes - 1}." if num_classes > 2 else "Binary datasets are not supported."
        raise AuditError(
            f"ADP with defense.members={config.members} requires at least {config.members + 1} classes, "
            f"got {num_classes}. {hint}"
        )


def build_defense(config: Config, build_context: DefenseBuildContext) -> ArgmaxDefense:
    weights = build_context.run_cached_stage("ADP ensemble", _train_ensemble, config=config)
    ensemble = build_ensemble(build_context.dataset, build_context.classifier, config)
    return ArgmaxDefense(load_frozen_model(ensemble, weights, build_context.device))


def build_ensemble(dataset: Dataset, classifier: ClassifierConfig, config: Config) -> AdpEnsemble:
    return AdpEnsemble(
        build_classifier(classifier, dataset.image_shape, dataset.num_classes) for _ in range(config.members)
    )


def _train_ensemble(context: StageContext, dataset: Dataset, classifier: ClassifierConfig, config: Config) -> StateDict:
    def compute_loss(ensemble: AdpEnsemble, images: Tensor, labels: Tensor) -> Tensor:
        return compute_adp_loss(ensemble.compute_member_logits(images), labels, config)

    return train_on_dataset(
        context, build_ensemble(dataset, classifier, config), dataset, config.recipe, loss_function=compute_loss
    )
