"""Feature Distillation (Liu et al., 2019): JPEG quantization with a table designed for a neural network."""

from collections.abc import Sequence
from functools import partial

from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import interpolate

from blackbox_audit.config.base import BaseConfig
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.block_dct import BLOCK_SIZE, quantize_blocks
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.torch_utils.inference import predict_in_batches


class Config(BaseConfig):
    high_step: PositiveFloat
    low_step: PositiveFloat
    low_frequencies: int = Field(ge=0, le=BLOCK_SIZE)
    compared_steps: tuple[tuple[PositiveFloat, PositiveFloat], ...]


def distill_features(images: Tensor, high_step: float, low_step: float, low_frequencies: int) -> Tensor:
    """Quantize each block's DCT: `low_step` gray levels for the lowest frequencies, `high_step` for the others."""
    steps = images.new_full((BLOCK_SIZE, BLOCK_SIZE), high_step)
    steps[:low_frequencies, :low_frequencies] = low_step
    size = images.shape[2:]
    block_aligned = _resize_images(images, [length + -length % BLOCK_SIZE for length in size])
    return _resize_images((quantize_blocks(block_aligned * 255, steps) / 255).clamp_(0, 1), size)


def _resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    return images if images.shape[2:] == tuple(size) else interpolate(images, tuple(size), mode="bilinear")


class FeatureDistillation(Defense):
    def __init__(self, network: nn.Module, config: Config) -> None:
        super().__init__()
        self.network, self.config = network, config

    def forward(self, images: Tensor) -> Tensor:
        return predict_in_batches(partial(self._predict_labels, self.config.high_step, self.config.low_step), images)

    def compute_diagnostics(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        metrics = {}
        for high_step, low_step in self.config.compared_steps:
            predictions = predict_in_batches(partial(self._predict_labels, high_step, low_step), images)
            accuracy = int((predictions == labels).sum()) / len(labels)
            metrics[f"clean_accuracy_at_steps_{high_step:g}_{low_step:g}"] = accuracy
        return metrics

    def _predict_labels(self, high_step: float, low_step: float, images: Tensor) -> Tensor:
        return self.network(distill_features(images, high_step, low_step, self.config.low_frequencies)).argmax(1)


def build_defense(config: Config, build_context: DefenseBuildContext) -> FeatureDistillation:
    return FeatureDistillation(build_context.load_vanilla_classifier(), config)
