"""The surrogate of the paper's two adversaries: one synthetic model (Table A3)."""

from collections.abc import Sequence

from torch import nn

from blackbox_audit.config.adversary import AdversaryConfig
from blackbox_audit.models.synthetic import SyntheticCNN


def build_surrogates(config: AdversaryConfig, image_shape: Sequence[int], num_classes: int) -> list[nn.Module]:
    channels, height, width = image_shape
    return [SyntheticCNN((channels, height, width), num_classes, config.width)]
