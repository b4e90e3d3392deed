"""BUZz (Nguyen et al., 2019): classifiers with fixed secret input transforms, combined by a unanimous vote."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self, assert_never, cast

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig, Fraction
from blackbox_audit.config.training import ClassifierConfig
from blackbox_audit.constants import NULL
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.limits import MIN_IMAGE_SIZE
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext, train_on_dataset
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.models.resize import BicubicResize
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model
from blackbox_audit.torch_utils.inference import predict_in_batches


class TransformConfig(BaseConfig):
    """The distribution of a member's matrices A and B."""

    secret: Literal["affine", "offset"]
    affine_std: PositiveFloat
    offset_share: Fraction


class Config(TransformConfig):
    members: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    sizes: tuple[Annotated[int, Field(ge=MIN_IMAGE_SIZE)], ...]
    reference_side: PositiveInt

    @model_validator(mode="after")
    def validate_member_indices(self) -> Self:
        if max(self.members) >= len(self.sizes):
            raise ValueError(f"members must be indices into sizes, from 0 to {len(self.sizes) - 1}, got {self.members}")
        return self


class SecretTransform(nn.Module):
    """Computes X A + B on each channel of the centered image X, then resizes to `output_size`."""

    weight: Tensor
    bias: Tensor

    def __init__(self, height: int, width: int, output_size: tuple[int, int], config: TransformConfig) -> None:
        super().__init__()
        match config.secret:
            case "affine":
                weight = torch.randn(width, width) * config.affine_std
                bias = torch.randn(height, width) * config.affine_std
            case "offset":
                weight = torch.eye(width)
                bias = (torch.rand(height, width) - 0.5) * (torch.rand(height, width) < config.offset_share)
            case _:
                assert_never(config.secret)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.resize = BicubicResize((height, width), output_size)

    def forward(self, images: Tensor) -> Tensor:
        # The classifier subtracts 0.5 from its input, so add it back.
        return self.resize((images - 0.5) @ self.weight + self.bias + 0.5)


class BuzzMember(nn.Module):
    def __init__(self, transform: SecretTransform, classifier: nn.Module) -> None:
        super().__init__()
        self.transform, self.classifier = transform, classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.transform(images))

    def predict_labels(self, images: Tensor) -> Tensor:
        # Activation memory is proportional to the resized area, which is up to 14 times the input's at paper scale.
        area_ratio = math.ceil(math.prod(self.transform.resize.output_size) / math.prod(images.shape[2:]))
        return predict_in_batches(self, images, area_ratio).argmax(1)


class BUZz(Defense):
    def __init__(self, members: Sequence[BuzzMember]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        first_member, *other_members = cast(Iterable[BuzzMember], self.members)
        predictions = first_member.predict_labels(images)
        for member in other_members:
            # One disagreement rejects an image, so later members skip the rejected ones.
            (indices,) = torch.where(predictions != NULL)
            if len(indices):
                predictions[indices[member.predict_labels(images[indices]) != predictions[indices]]] = NULL
        return predictions


def build_defense(config: Config, build_context: DefenseBuildContext) -> BUZz:
    transform_config = TransformConfig(**config.model_dump(include=set(TransformConfig.model_fields)))
    dataset, members = build_context.dataset, []
    for index in config.members:
        scale = config.sizes[index] / config.reference_side
        height, width = (max(round(length * scale), MIN_IMAGE_SIZE) for length in dataset.image_shape[1:])
        weights = build_context.run_cached_stage(
            f"BUZz member {index}", _train_member, size=(height, width), transform_config=transform_config
        )
        member = build_member(dataset, build_context.classifier, (height, width), transform_config)
        load_frozen_model(member, weights, build_context.device)
        members.append(member)
    return BUZz(members)


def build_member(
    dataset: Dataset, classifier: ClassifierConfig, size: tuple[int, int], transform_config: TransformConfig
) -> BuzzMember:
    channels, height, width = dataset.image_shape
    return BuzzMember(
        SecretTransform(height, width, size, transform_config),
        build_classifier(classifier, (channels, *size), dataset.num_classes),
    )


def _train_member(
    context: StageContext,
    dataset: Dataset,
    classifier: ClassifierConfig,
    size: tuple[int, int],
    transform_config: TransformConfig,
) -> StateDict:
    return train_on_dataset(
        context, build_member(dataset, classifier, size, transform_config), dataset, classifier.recipe
    )
