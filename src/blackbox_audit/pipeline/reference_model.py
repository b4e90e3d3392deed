"""The differentiable model of a gray-box or white-box attack."""

from typing import NamedTuple

from torch import nn

from blackbox_audit.attacks.registry import AttackSpec
from blackbox_audit.cache.stages import Stage
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import DefenseSpec
from blackbox_audit.pipeline.defense_stage import define_differentiable_model_stage


class ReferenceModel(NamedTuple):
    """Both fields are None for an attack that requires no such model."""

    stage: Stage[nn.Module | None] | None = None
    skip_reason: str | None = None


def equals_white_box_attack(attack: AttackSpec, defense: DefenseSpec) -> bool:
    """A gray-box attack on the baseline differentiates the attacked model itself."""
    return defense.is_baseline and attack.uses_undefended_model


def load_reference_model(
    attack: AttackSpec,
    defense: DefenseSpec,
    baseline: DefenseSpec | None,
    build_context: DefenseBuildContext,
    max_total_queries: int | None,
) -> ReferenceModel:
    if attack.uses_undefended_model:
        source, skip_reason = baseline, "There is no baseline that is a differentiable module."
    elif "defense_model" not in attack.inputs:
        return ReferenceModel()
    elif max_total_queries is None:
        source, skip_reason = defense, "The defense is not a differentiable module."
    else:
        return ReferenceModel(skip_reason="max_total_queries cannot limit gradient computations.")
    if source and (stage := define_differentiable_model_stage(source, build_context)).value is not None:
        return ReferenceModel(stage)
    return ReferenceModel(skip_reason=skip_reason)
