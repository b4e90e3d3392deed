"""The stages that build a defense, as an oracle or as a differentiable model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.digest import compute_module_digest
from blackbox_audit.cache.stages import Stage
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.defenses import custom
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import DefenseSpec, import_defense_module, parse_defense_config
from blackbox_audit.defenses.user_logits import build_differentiable_model
from blackbox_audit.defenses.user_modules import get_primary_module
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.model_outputs import MIN_PROBABILITY_SAMPLE_COUNT


@dataclass(frozen=True)
class _UnhashedArgument[Value]:
    """A stage argument that does not affect the stage's result, and so is excluded from its key."""

    value: Value
    digest = ""


def define_oracle_stage(
    spec: DefenseSpec, build_context: DefenseBuildContext, max_total_queries: int | None = None
) -> Stage[Oracle]:
    """A built-in defense is trained or loaded only when a stage that is not cached queries it."""
    arguments: dict[str, Any] = {
        "stored": False,
        "num_classes": build_context.dataset.num_classes,
        "max_total_queries": _UnhashedArgument(max_total_queries),
    }
    if spec.user_function is None:
        defense = _define_builtin_defense_stage(spec, build_context)
        return build_context.stages.define_stage("oracle", _build_builtin_oracle, defense=defense, **arguments)
    stage = build_context.stages.define_stage(
        "defense", _build_user_oracle, cache_directory=spec.cache_directory, spec=spec, **arguments
    )
    _ = stage.value  # The probe queries must precede the first cache read.
    return stage


def define_differentiable_model_stage(spec: DefenseSpec, build_context: DefenseBuildContext) -> Stage[nn.Module | None]:
    """The defense as a module from images to logits, or None. No hard-label attacker may receive it."""
    define_stage, dataset = build_context.stages.define_stage, build_context.dataset
    if spec.user_function is None:
        defense = _define_builtin_defense_stage(spec, build_context)
        return define_stage("differentiable model", _get_builtin_differentiable_model, stored=False, defense=defense)
    module = get_primary_module(spec.user_function.function)
    return define_stage(
        "differentiable model",
        _build_user_differentiable_model,
        stored=False,
        cache_directory=spec.cache_directory,
        spec=spec,
        weights_digest=None if module is None or spec.cache is None else compute_module_digest(module),
        images=dataset.train_images[:MIN_PROBABILITY_SAMPLE_COUNT],
        num_classes=dataset.num_classes,
    )


def _define_builtin_defense_stage(spec: DefenseSpec, build_context: DefenseBuildContext) -> Stage[Defense]:
    return build_context.stages.define_stage(
        "defense",
        _build_builtin_defense,
        stored=False,
        dynamic_module_name=import_defense_module(spec.config.module).__name__,
        module_name=spec.config.module,
        config=parse_defense_config(spec.config),
        build_context=build_context,
    )


def _build_builtin_defense(
    context: StageContext, module_name: str, config: BaseConfig, build_context: DefenseBuildContext
) -> Defense:
    return import_defense_module(module_name).build_defense(config, build_context).to(context.device).eval()


def _build_builtin_oracle(
    context: StageContext, defense: Defense, num_classes: int, max_total_queries: _UnhashedArgument[int | None]
) -> Oracle:
    return Oracle(defense, num_classes, max_total_queries=max_total_queries.value)


def _get_builtin_differentiable_model(context: StageContext, defense: Defense) -> nn.Module | None:
    return defense.get_differentiable_model()


def _build_user_oracle(
    context: StageContext, spec: DefenseSpec, num_classes: int, max_total_queries: _UnhashedArgument[int | None]
) -> Oracle:
    def log_message(message: str) -> None:
        if context.show_progress:
            tqdm.write(f"{spec.config.name}: {message}", file=sys.stderr)

    assert spec.user_function and spec.config.max_retries is not None
    defense = custom.UserDefense(spec.user_function, num_classes)
    reset_defense: Callable[[], object] | None = defense.reset_state if defense.can_reset else None
    oracle = Oracle(
        defense,
        num_classes,
        batch_size=spec.config.batch_size,
        max_retries=spec.config.max_retries,
        max_total_queries=max_total_queries.value,
        reset_defense=reset_defense,
        log_message=log_message,
    )
    if spec.cache:
        spec.cache.attach_oracle(oracle, log_message)
        if oracle.total_query_count and spec.user_function.reset:
            oracle.reset_state()  # Remove the probe queries from the defense's history.
    return oracle


def _build_user_differentiable_model(
    context: StageContext, spec: DefenseSpec, weights_digest: str | None, images: Tensor, num_classes: int
) -> nn.Module | None:
    """`weights_digest` is in the key because a changed baseline clears only its own cache, not the defense's."""
    assert spec.user_function
    return build_differentiable_model(spec.user_function.function, to_float_images(images), num_classes)
