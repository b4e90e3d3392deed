"""The pure adversary, which trains the synthetic model on true labels and makes no query."""

from torch import Tensor

from blackbox_audit.adversaries.base import SurrogateTrainingResult
from blackbox_audit.adversaries.synthetic import build_surrogates
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.adversary import PureConfig


def train_surrogates(
    context: StageContext, config: PureConfig, images: Tensor, labels: Tensor, num_classes: int
) -> SurrogateTrainingResult:
    # Importing Lightning takes seconds, and a cached run does not need it.
    from blackbox_audit.training.trainer import TensorDataModule, train_model

    (model,) = build_surrogates(config, images.shape[1:], num_classes)
    train_model(context, model, TensorDataModule(images, labels, config.recipe))
    return {"state_dicts": [model.state_dict()], "attacker_image_count": len(images), "rounds": []}
