"""The dataset, classifier config and cached stages that are available to `build_defense`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.digest import compute_digest
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.errors import AuditError
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model


@dataclass(frozen=True)
class DefenseBuildContext:
    stages: StageRunner
    dataset: Dataset
    classifier: ClassifierConfig

    @property
    def digest(self) -> str | None:
        return compute_digest([self.dataset, self.classifier, self.stages.context.seed])

    @property
    def device(self) -> torch.device:
        return self.stages.context.device

    def run_cached_stage[StageResult](
        self, name: str, function: Callable[..., StageResult], /, **arguments: Any
    ) -> StageResult:
        """Return `function(context, dataset=..., classifier=..., **arguments)`, cached across runs and variants.

        `function` must be defined at module level, and return tensors or plain containers of them. Torch's global
        generator is seeded from `name`. Pass only the config values that it reads, so that variants share the result.
        """
        return self.stages.run_stage(name, function, dataset=self.dataset, classifier=self.classifier, **arguments)

    def load_vanilla_weights(self) -> StateDict:
        return self.run_cached_stage("vanilla classifier", train_classifier)

    def load_vanilla_classifier(self) -> nn.Module:
        """Return the trained undefended classifier, frozen and in eval mode."""
        return load_classifier(self.dataset, self.classifier, self.load_vanilla_weights(), self.device)


def load_classifier(
    dataset: Dataset, classifier: ClassifierConfig, weights: StateDict, device: torch.device
) -> nn.Module:
    return load_frozen_model(build_classifier(classifier, dataset.image_shape, dataset.num_classes), weights, device)


def train_on_dataset(
    context: StageContext, network: nn.Module, dataset: Dataset, training_config: TrainingConfig, **options: Any
) -> StateDict:
    """Train `network` on the training set and return its weights. `options` are passed to `train_model`."""
    from blackbox_audit.training.trainer import TensorDataModule, train_model

    if dataset.train_labels is None:
        raise AuditError("A built-in defense requires labels for the training images, got None.")
    train_model(
        context, network, TensorDataModule(dataset.train_images, dataset.train_labels, training_config), **options
    )
    return network.state_dict()


def train_classifier(context: StageContext, dataset: Dataset, classifier: ClassifierConfig) -> StateDict:
    return train_on_dataset(
        context, build_classifier(classifier, dataset.image_shape, dataset.num_classes), dataset, classifier.recipe
    )
