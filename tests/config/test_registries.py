import inspect
from importlib import import_module
from pkgutil import resolve_name

import pytest

from blackbox_audit import AuditError
from blackbox_audit.adversaries.registry import ADVERSARIES, get_adversary
from blackbox_audit.attacks.registry import ATTACKS, get_attack
from blackbox_audit.config.plan import plan_attack


@pytest.mark.parametrize("name", [name for name, spec in ATTACKS.items() if spec.function])
def test_attack_function_accepts_its_registered_inputs_and_planned_arguments(build_config, name):
    spec = get_attack(name)
    arguments = plan_attack(spec, False, build_config(), 1).arguments
    signature = inspect.signature(resolve_name(spec.function))
    mode_arguments = {"targeted": True} if "targeted" in spec.modes else {}
    signature.bind(*spec.inputs, **arguments, **mode_arguments, progress=None)


@pytest.mark.parametrize("name", ADVERSARIES)
def test_adversary_module_accepts_its_registered_inputs(build_config, name):
    spec = get_adversary(name)
    parameters = inspect.signature(import_module(spec.module).train_surrogates).parameters
    assert parameters.keys() == {"context", "config", "images", *spec.inputs}
    assert type(build_config(adversary=name).adversary) is resolve_name(spec.config_class)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attack.methods": ["square"]}, "attack.methods.0: Input should be 'fgsm' or"),
        ({"attack.methods": ["noise"]}, "attack.methods.0: Input should be 'fgsm' or"),
        ({"attack.square.steps": 1}, "attack.square: There is no such key"),
        ({"attack.transfer.restarts": 1}, "attack.transfer.restarts: There is no such key"),
        ({"adversary.name": "weak"}, "Unknown adversary 'weak'; expected one of pure, "),
        ({"adversary.rounds": 0}, "adversary.rounds: Input should be greater than or equal to 1"),
        ({"objective.attack": "rays"}, "objective.attack: rays is not among"),
        ({"attack.methods": ["rays"], "objective.mode": "targeted"}, "objective.mode: this run has no targeted attack"),
        (
            {"attack.methods": ["mim", "rays"], "objective.attack": "rays", "objective.mode": "targeted"},
            "objective.mode: this run has no targeted rays",
        ),
    ],
)
def test_invalid_attack_or_adversary_config_error_names_the_key(build_config, overrides, message):
    with pytest.raises(AuditError, match=message):
        build_config(overrides)


def test_get_attack_rejects_an_unknown_name():
    with pytest.raises(AuditError, match="Unknown attack 'square'"):
        get_attack("square")
