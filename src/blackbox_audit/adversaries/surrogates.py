"""The ensemble of an adversary's trained surrogate models."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor, nn

from blackbox_audit.adversaries.base import SurrogateTrainingResult
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.adversary import AdversaryConfig
from blackbox_audit.models.pretrained import UserSurrogates
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.freezing import load_frozen_model
from blackbox_audit.torch_utils.inference import predict_in_batches


class SurrogateEnsemble(nn.Module):
    """Averages the members' first `num_classes` logits, which excludes a trailing rejection logit."""

    def __init__(self, members: Sequence[nn.Module], num_classes: int) -> None:
        super().__init__()
        self.members, self.num_classes = nn.ModuleList(members), num_classes

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(images)[:, : self.num_classes] for member in self.members]).mean(0)


def load_surrogates(
    context: StageContext,
    module_name: str,
    config: AdversaryConfig,
    training: SurrogateTrainingResult,
    user_surrogates: UserSurrogates,
    image_shape: Sequence[int],
    num_classes: int,
) -> SurrogateEnsemble:
    """Build the networks with the adversary module `module_name`, and load the weights in `training`."""
    networks = import_module(module_name).build_surrogates(config, image_shape, num_classes)
    networks += user_surrogates.build_adapted_models(image_shape, num_classes, context.device)
    members = [
        load_frozen_model(network, state_dict, context.device)
        for network, state_dict in zip(networks, training["state_dicts"], strict=True)
        if state_dict is not None
    ]
    return SurrogateEnsemble(members, num_classes).eval()


def predict_labels(context: StageContext, surrogates: SurrogateEnsemble, images: Tensor) -> Tensor:
    with context.autocast():
        return predict_in_batches(surrogates, images).argmax(1)


def summarize_architecture(context: StageContext, surrogates: SurrogateEnsemble) -> list[dict]:
    """Return the rows of the paper's Table A3 for a synthetic model, and no rows for other surrogates."""
    model = surrogates.members[0]
    return model.summarize_layers() if isinstance(model, SyntheticCNN) else []
