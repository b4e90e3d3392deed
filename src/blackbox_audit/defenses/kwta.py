"""k-WTA (Xiao et al., 2020): a discontinuous activation that keeps the k largest values of each layer."""

from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import pad

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig, Fraction
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import ArgmaxDefense
from blackbox_audit.defenses.build_context import DefenseBuildContext, train_on_dataset
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.torch_utils.batching import get_inference_batch_size
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model

Gamma = Annotated[float, Field(ge=0.001, le=1)]


class FineTuningConfig(BaseConfig):
    step: Gamma
    epochs_per_step: PositiveInt
    recipe: TrainingConfig


class Config(BaseConfig):
    gamma: Gamma
    first_gamma: Gamma
    fall_from: Fraction
    fall_until: Fraction
    fine_tuning: FineTuningConfig | None

    @model_validator(mode="after")
    def validate_gamma_schedule(self) -> Self:
        if self.gamma > self.first_gamma:
            raise ValueError(f"first_gamma must be at least gamma={self.gamma}, got {self.first_gamma}")
        if self.fall_from >= self.fall_until:
            raise ValueError(f"fall_from must be less than fall_until={self.fall_until}, got {self.fall_from}")
        return self


class KWinnersTakeAll(nn.Module):
    """Keeps the largest fraction `gamma` of each image's activations, including ties, and zeroes the others."""

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__()
        self.set_gamma(gamma)

    def set_gamma(self, gamma: float) -> None:
        # An integer, so that rounding cannot change k. Not a buffer, because reading one synchronizes with the GPU.
        self.gamma_per_mille = round(1000 * gamma)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.gamma_per_mille)

    def set_extra_state(self, state: Tensor) -> None:
        self.gamma_per_mille = int(state)

    def forward(self, values: Tensor) -> Tensor:
        activations = values.detach().movedim(1, -1).flatten(1)  # A view, in the channels-last memory format.
        k = max(activations.shape[1] * self.gamma_per_mille // 1000, 1)
        return values * (values >= find_kth_largest_value(activations, k).view(-1, *[1] * (values.ndim - 1)))


def find_kth_largest_value(rows: Tensor, k: int) -> Tensor:
    if rows.device.type != "cpu":
        return rows.topk(k, sorted=False).values.amin(1)
    # On a CPU, topk is as slow as the convolutions. NumPy's vectorized partition is several times faster.
    promoted_rows = rows.to(torch.promote_types(rows.dtype, torch.float32))  # NumPy has no bfloat16.
    return torch.from_numpy(np.partition(promoted_rows.numpy(), -k)[:, -k]).to(rows.dtype)


class FixedBatchSizeModel(nn.Module):
    """Pads every batch to one size before it calls `network`.

    Kernels round differently at different batch sizes, and one bit can change the top k and therefore the label.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        batch_size = max(get_inference_batch_size(images) // 4, 1)
        padded_images = pad(images, (0, 0, 0, 0, 0, 0, 0, -len(images) % batch_size))
        return torch.cat([self.network(batch) for batch in padded_images.contiguous().split(batch_size)])[: len(images)]


class KWTA(ArgmaxDefense):
    def forward(self, images: Tensor) -> Tensor:
        # FixedBatchSizeModel splits the batch. Splitting it here too would add padding to every part.
        return self.network(images).argmax(1)


def anneal_gamma(config: Config, completed_fraction: float) -> float:
    """Return gamma at `completed_fraction` of the first training. It is constant if fine-tuning follows."""
    if config.fine_tuning:
        return config.first_gamma
    annealed_fraction = min(max((completed_fraction - config.fall_from) / (config.fall_until - config.fall_from), 0), 1)
    return config.first_gamma + annealed_fraction * (config.gamma - config.first_gamma)


def compute_fine_tuning_gamma(config: Config, fine_tuning: FineTuningConfig, epoch: int) -> float:
    return max(config.first_gamma - fine_tuning.step * (1 + epoch // fine_tuning.epochs_per_step), config.gamma)


def build_defense(config: Config, build_context: DefenseBuildContext) -> KWTA:
    weights = build_context.run_cached_stage("k-WTA classifier", _train_classifier, config=config)
    network = build_kwta_network(build_context.dataset, build_context.classifier)
    return KWTA(FixedBatchSizeModel(load_frozen_model(network, weights, build_context.device)))


def build_kwta_network(dataset: Dataset, classifier: ClassifierConfig) -> nn.Module:
    return build_classifier(classifier, dataset.image_shape, dataset.num_classes, KWinnersTakeAll)


def _train_classifier(
    context: StageContext, dataset: Dataset, classifier: ClassifierConfig, config: Config
) -> StateDict:
    network = build_kwta_network(dataset, classifier)
    activation_layers = [layer for layer in network.modules() if isinstance(layer, KWinnersTakeAll)]

    def set_gamma(gamma: float) -> None:
        for layer in activation_layers:
            layer.set_gamma(gamma)

    train_on_dataset(
        context,
        network,
        dataset,
        classifier.recipe,
        before_step=lambda _, completed_fraction: set_gamma(anneal_gamma(config, completed_fraction)),
    )
    if fine_tuning := config.fine_tuning:
        train_on_dataset(
            context,
            network,
            dataset,
            fine_tuning.recipe,
            name="fine-tuning",
            before_step=lambda epoch, _: set_gamma(compute_fine_tuning_gamma(config, fine_tuning, epoch)),
        )
    set_gamma(config.gamma)
    return network.state_dict()
