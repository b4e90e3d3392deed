"""Surrogates that the user supplies: modules, and pretrained timm models."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from blackbox_audit.cache.digest import compute_module_digest
from blackbox_audit.errors import AuditError
from blackbox_audit.models.building_blocks import convert_to_channels_last
from blackbox_audit.torch_utils.model_outputs import ScoreFormat, extract_logits

_INITIAL_REJECTION_LOGIT = -10.0


class TimmClassifier(nn.Module):
    """A pretrained timm model with its input normalization, for images in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        import timm  # The import takes a second, and only a named surrogate needs it.

        super().__init__()
        try:
            self.model = timm.create_model(name, pretrained=True)
        except Exception as error:
            raise AuditError(f"adversary.surrogates: cannot load the timm model {name!r}: {error}") from error
        config = cast(dict[str, Any], self.model.pretrained_cfg)
        self.required_size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(-1, 1, 1))
        convert_to_channels_last(self.model)

    def forward(self, images: Tensor) -> Tensor:
        if self.required_size not in (None, images.shape[2:]):
            images = interpolate(images, self.required_size, mode="bilinear")
        return self.model((images - self.mean) / self.std)  # Broadcasting expands a grayscale image.


class AdaptedSurrogate(nn.Module):
    """A private copy of `model`, with a linear layer from its outputs to `num_classes` logits and a rejection logit.

    If `model` has `num_classes` outputs, the layer starts as the identity.
    """

    def __init__(self, model: nn.Module, image_shape: Sequence[int], num_classes: int, device: torch.device) -> None:
        super().__init__()
        self.model = deepcopy(model).to(device, torch.float32).eval().requires_grad_(True)
        self.score_format = ScoreFormat()
        try:
            with torch.no_grad():
                output_count = self._compute_features(torch.rand(16, *image_shape, device=device)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise AuditError(
                f"surrogates: {type(model).__name__} fails on images of shape {tuple(image_shape)}: {error}"
            ) from error
        self.has_matching_outputs = output_count == num_classes
        self.head = nn.Linear(output_count, num_classes + 1, device=device)
        with torch.no_grad():
            self.head.weight.copy_(torch.eye(num_classes + 1, output_count) * self.has_matching_outputs)
            self.head.bias.zero_()[-1] = _INITIAL_REJECTION_LOGIT * self.has_matching_outputs

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._compute_features(images))

    def _compute_features(self, images: Tensor) -> Tensor:
        return extract_logits(self.model(images), len(images), self.score_format)


@dataclass(frozen=True, eq=False)
class UserSurrogates:
    """The user's models, which are never modified."""

    models: Sequence[nn.Module] = ()

    @cached_property
    def digest(self) -> list[str]:
        return [repr(model) + compute_module_digest(model) for model in self.models]

    def build_adapted_models(
        self, image_shape: Sequence[int], num_classes: int, device: torch.device
    ) -> list[AdaptedSurrogate]:
        return [AdaptedSurrogate(model, image_shape, num_classes, device) for model in self.models]
