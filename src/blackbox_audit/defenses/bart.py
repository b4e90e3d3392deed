"""BaRT (Raff et al., 2019): applies a random chain of image transforms to each query before classification."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.training import ClassifierConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.bart_transforms import apply_random_chains, sample_training_group_counts, validate_chain
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext, load_classifier, train_classifier
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.batching import compute_batch_size
from blackbox_audit.torch_utils.freezing import StateDict
from blackbox_audit.torch_utils.images import from_float_images, to_float_images
from blackbox_audit.torch_utils.inference import predict_in_batches


class Config(BaseConfig):
    groups: NonNegativeInt
    training_groups: NonNegativeInt


class BaRT(Defense):
    max_batch_elements = 2**24  # A batch is split among 25 transforms, each of which has a high cost per call.

    def __init__(self, network: nn.Module, group_count: int) -> None:
        super().__init__()
        self.network, self.group_count = network, group_count

    def forward(self, images: Tensor) -> Tensor:
        transformed_images = apply_random_chains(images, torch.full((len(images),), self.group_count), self.generator)
        return predict_in_batches(self.network, transformed_images).argmax(1)


def validate_dataset(config: Config, image_shape: Sequence[int], num_classes: int) -> None:
    for key, group_count in config:
        try:
            validate_chain(image_shape, group_count)
        except AuditError as error:
            raise AuditError(f"defense.{key}: {error}") from None


def build_defense(config: Config, build_context: DefenseBuildContext) -> BaRT:
    weights = build_context.run_cached_stage("BaRT classifier", _train_classifier, max_groups=config.training_groups)
    return BaRT(
        load_classifier(build_context.dataset, build_context.classifier, weights, build_context.device), config.groups
    )


def transform_training_images(context: StageContext, images: Tensor, max_groups: int) -> Tensor:
    """Apply 0 to `max_groups` groups to each image. The result keeps the dtype of `images`, to bound memory."""
    transformed_images, generator = torch.empty_like(images), torch.default_generator
    batch_size = compute_batch_size(BaRT.max_batch_elements, images)
    with context.create_progress_bar(len(images), "transforming") as progress_bar:
        for source, target in zip(images.split(batch_size), transformed_images.split(batch_size), strict=True):
            batch = apply_random_chains(
                to_float_images(source), sample_training_group_counts(len(source), max_groups, generator), generator
            )
            target.copy_(from_float_images(batch, images.dtype))
            progress_bar.update(len(source))
    return transformed_images


def _train_classifier(
    context: StageContext, dataset: Dataset, classifier: ClassifierConfig, max_groups: int
) -> StateDict:
    dataset = replace(dataset, train_images=transform_training_images(context, dataset.train_images, max_groups))
    return train_classifier(context, dataset, classifier)
