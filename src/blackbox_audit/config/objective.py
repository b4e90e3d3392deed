"""The `objective` config section, which selects the value that a job returns to a sweeper."""

from collections.abc import Sequence
from typing import Literal

from blackbox_audit.attacks.registry import Mode
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.errors import AuditError


class ObjectiveConfig(BaseConfig):
    metric: Literal[
        "defense_accuracy",
        "improvement",
        "paired_improvement",
        "clean_accuracy",
        "null_rate",
        "agreement",
        "robust_accuracy",
        "conditional_robust_accuracy",
    ]
    attack: str | None
    mode: Mode | None

    @property
    def is_summary_metric(self) -> bool:
        return self.metric in ("robust_accuracy", "conditional_robust_accuracy")


def validate_objective(objective: ObjectiveConfig, attack_modes: Sequence[tuple[str, Mode]]) -> None:
    """Raise `AuditError` unless `objective` selects some of the run's (attack, mode) pairs `attack_modes`."""
    if objective.is_summary_metric and (objective.attack or objective.mode):
        raise AuditError(
            f"objective.metric={objective.metric} is the worst case over all untargeted attacks, so objective.attack "
            "and objective.mode must be null. Select the attacks with attack.methods."
        )
    names = dict.fromkeys(name for name, _ in attack_modes)
    if objective.attack not in (None, *names):
        raise AuditError(f"objective.attack: {objective.attack} is not among this run's attacks ({', '.join(names)}).")
    if objective.mode not in (None, *(mode for name, mode in attack_modes if objective.attack in (None, name))):
        raise AuditError(f"objective.mode: this run has no {objective.mode} {objective.attack or 'attack'}.")
