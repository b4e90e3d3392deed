"""The attack plan of a run: attacks, modes and arguments."""

import sys
from pkgutil import resolve_name
from typing import Any

from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.attacks.registry import ATTACKS, AttackSpec, format_mode, get_attack
from blackbox_audit.config.attacks import AttackMethodConfig
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.objective import validate_objective
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.errors import AuditError


class PlannedAttack(BaseConfig):
    """The field names are hashed into `settings_id`."""

    method: str
    targeted: bool
    images: int
    arguments: dict[str, Any]  # keyword arguments of the attack's function

    @property
    def spec(self) -> AttackSpec:
        return get_attack(self.method)

    @property
    def stage_name(self) -> str:
        return f"{self.method} {format_mode(self.targeted)}"

    @property
    def max_query_count(self) -> int:
        return self.images * self.arguments["queries"] if self.spec.uses_oracle else 0


def select_attacks(config: AuditConfig) -> list[AttackSpec]:
    """Return the attacks in `attack.methods`, or else those of `attack.suite` that support the norm."""
    if config.attack.methods is not None:
        specs = [get_attack(name) for name in dict.fromkeys(config.attack.methods)]
        if unsupported_names := [spec.name for spec in specs if config.norm not in spec.norms]:
            raise AuditError(f"attack.methods: {', '.join(unsupported_names)} cannot run with norm={config.norm}.")
        # The cascade requires an attack that skips solved images to follow those that solve them.
        return sorted(specs, key=lambda spec: spec.skips_solved_images)
    match config.attack.suite:
        case "standard":
            specs = [spec for spec in ATTACKS.values() if spec.is_standard_attack]
        case "paper":
            specs = [spec for spec in ATTACKS.values() if spec.is_paper_attack]
            specs += map(get_attack, get_adversary(config.adversary.name).extra_attacks)
    return [spec for spec in specs if config.norm in spec.norms]


def plan_attacks(config: AuditConfig, test_image_count: int = sys.maxsize) -> list[PlannedAttack]:
    """Return the controls, then each selected attack in each of `attack.modes` that it supports."""
    specs, modes = select_attacks(config), list(dict.fromkeys(config.attack.modes))
    if config.attack.is_standard_suite:
        if "untargeted" not in modes:
            raise AuditError("attack.modes: the standard suite is untargeted. Use attack=all, or set attack.methods.")
        modes = ["untargeted"]
    elif not config.adversary.has_surrogates and (names := [spec.name for spec in specs if spec.requires_surrogates]):
        raise AuditError(
            f"adversary.surrogates: {', '.join(names)} cannot run without a surrogate. Name a pretrained one, such as "
            "resnet50.a1_in1k, or train from scratch with adversary.copies=[cnn]."
        )
    attacks = [
        plan_attack(spec, mode == "targeted", config, test_image_count)
        for spec in specs
        for mode in modes
        if mode in spec.modes
    ]
    if not attacks and config.attack.examples is None:
        reasons = "".join(f" {spec.title} is {spec.modes[0]} only." for spec in specs)
        raise AuditError(f"attack.methods and attack.modes leave no attack to run.{reasons}")
    attack_modes = [(attack.method, format_mode(attack.targeted)) for attack in attacks]
    if config.attack.examples:
        attack_modes += [(spec.name, mode) for spec in ATTACKS.values() if spec.function is None for mode in spec.modes]
    validate_objective(config.objective, attack_modes)
    controls = [plan_attack(spec, False, config, test_image_count) for spec in ATTACKS.values() if spec.is_control]
    return controls + attacks


def plan_attack(spec: AttackSpec, targeted: bool, config: AuditConfig, max_image_count: int) -> PlannedAttack:
    config_class: type[AttackMethodConfig] = resolve_name(spec.config_class)
    method_config = config_class.model_validate(config.attack.method_sections.get(spec.name, {}))
    return PlannedAttack(
        method=spec.name,
        targeted=targeted,
        images=min(method_config.get_image_count(config), max_image_count),
        arguments=method_config.build_arguments(config),
    )


def requires_surrogate_training(config: AuditConfig, attacks: list[PlannedAttack]) -> bool:
    return config.adversary.has_surrogates and any(attack.spec.uses_surrogates for attack in attacks)
