"""ECOC (Verma and Swami, 2019): separate networks predict the bits of a codeword, which is decoded to a class."""

from typing import Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import softsign

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import ArgmaxDefense
from blackbox_audit.defenses.build_context import DefenseBuildContext, train_on_dataset
from blackbox_audit.defenses.ecoc_network import BitNetwork, EcocNetworkConfig
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model


class Config(BaseConfig):
    bits: PositiveInt
    members: PositiveInt
    code_seed: int = Field(ge=0, lt=2**32)
    network: EcocNetworkConfig | None
    recipe: TrainingConfig

    @model_validator(mode="after")
    def validate_bit_count(self) -> Self:
        if self.bits.bit_count() != 1 or self.bits % self.members:
            raise ValueError(f"bits must be a power of two and a multiple of members={self.members}, got {self.bits}")
        return self


def build_codewords(num_classes: int, min_bit_count: int, seed: int) -> Tensor:
    """Return one ±1 row of a shuffled Hadamard matrix per class. The length doubles until it covers the classes."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < max(min_bit_count, num_classes):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    matrix[::2, 0] = -1  # Otherwise the first bit would be constant across classes.
    generator = np.random.RandomState(seed)  # The authors' generator. NumPy guarantees that its stream is stable.
    generator.shuffle(matrix)
    return torch.tensor(matrix[:num_classes, generator.permutation(len(matrix))])


class EcocEnsemble(nn.Module):
    code: Tensor

    def __init__(self, dataset: Dataset, classifier: ClassifierConfig, config: Config) -> None:
        super().__init__()
        self.register_buffer("code", build_codewords(dataset.num_classes, config.bits, config.code_seed).contiguous())
        bits_per_member = self.code.shape[1] // config.members
        self.members = nn.ModuleList(
            BitNetwork(dataset.image_shape, bits_per_member, config.network)
            if config.network
            else build_classifier(classifier, dataset.image_shape, bits_per_member)
            for _ in range(config.members)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the class logits, with shape (N, classes)."""
        return compute_correlations(self.compute_bit_logits(images), self.code)

    def compute_bit_logits(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], 1).float()


def compute_hinge_loss(ensemble: EcocEnsemble, images: Tensor, labels: Tensor) -> Tensor:
    """Return the hinge loss, averaged over each member's bits and summed over the members."""
    return (1 - ensemble.code[labels] * ensemble.compute_bit_logits(images)).relu().mean() * len(ensemble.members)


def compute_correlations(bit_logits: Tensor, code: Tensor) -> Tensor:
    """Return the correlation of tanh(`bit_logits`) with each row of `code`.

    The float32 gradient of tanh is zero for logits above about 9, which would mask the gradient from a white-box
    attack. The backward pass therefore uses the gradient of softsign, which decays only quadratically.
    """
    smooth_bits = softsign(bit_logits)
    return (bit_logits.detach().tanh() + (smooth_bits - smooth_bits.detach())) @ code.T


def build_defense(config: Config, build_context: DefenseBuildContext) -> ArgmaxDefense:
    ensemble = EcocEnsemble(build_context.dataset, build_context.classifier, config)
    weights = build_context.run_cached_stage("ECOC ensemble", _train_ensemble, config=config)
    return ArgmaxDefense(load_frozen_model(ensemble, weights, build_context.device))


def _train_ensemble(context: StageContext, dataset: Dataset, classifier: ClassifierConfig, config: Config) -> StateDict:
    return train_on_dataset(
        context, EcocEnsemble(dataset, classifier, config), dataset, config.recipe, loss_function=compute_hinge_loss
    )
