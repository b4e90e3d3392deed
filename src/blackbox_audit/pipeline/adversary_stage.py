"""The stages that train and load the adversary's surrogates."""

from importlib import import_module
from typing import Any

from blackbox_audit.adversaries.base import SurrogateTrainingResult
from blackbox_audit.adversaries.inputs import count_attacker_images
from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.adversaries.surrogates import SurrogateEnsemble, load_surrogates
from blackbox_audit.cache.stages import Stage, StageRunner
from blackbox_audit.config.adversary import AdversaryConfig
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.models.pretrained import UserSurrogates
from blackbox_audit.oracle.session import Oracle


def define_training_stage(
    stages: StageRunner,
    config: AuditConfig,
    dataset: Dataset,
    oracle: Stage[Oracle],
    budget: int | None,
    user_surrogates: UserSurrogates,
) -> Stage[SurrogateTrainingResult]:
    """The stage's key covers the adversary's own module, and only the inputs that its registry entry lists."""
    spec, image_count = get_adversary(config.adversary.name), count_attacker_images(config.adversary, dataset)
    inputs = {
        "labels": None if dataset.train_labels is None else dataset.train_labels[:image_count],
        "num_classes": dataset.num_classes,
        "oracle": oracle,
        "budget": budget,
        "eps": config.effective_eps,
        "norm": config.norm,
        "user_surrogates": user_surrogates,
    }
    arguments: dict[str, Any] = {name: inputs[name] for name in spec.inputs}
    return stages.define_stage(
        f"{spec.name} adversary",
        import_module(spec.module).train_surrogates,
        config=config.adversary,
        images=dataset.train_images[:image_count],
        **arguments,
    )


def define_surrogates_stage(
    stages: StageRunner,
    config: AdversaryConfig,
    dataset: Dataset,
    training: Stage[SurrogateTrainingResult],
    user_surrogates: UserSurrogates,
) -> Stage[SurrogateEnsemble]:
    module_name = get_adversary(config.name).module
    return stages.define_stage(
        "copies",  # The seed is derived from this name.
        load_surrogates,
        stored=False,
        dynamic_module_name=module_name,
        module_name=module_name,
        config=config,
        training=training,
        user_surrogates=user_surrogates,
        image_shape=dataset.image_shape,
        num_classes=dataset.num_classes,
    )
