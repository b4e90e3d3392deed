"""Display names and sort order of attacks, adversaries, threat models and config values."""

from collections.abc import Iterable
from typing import NamedTuple

from blackbox_audit.attacks.registry import ATTACKS, THREAT_MODELS, AttackSpec
from blackbox_audit.constants import MAX_LEVEL
from blackbox_audit.report.text import is_number

HARD_LABEL_THREAT_MODELS = ("transfer", "query")
REFERENCE_THREAT_MODELS = ("gray_box", "white_box")
NOISE_CONTROL = "noise"
NORM_TITLES = {"linf": "L-infinity", "l2": "L2"}


class AttackKey(NamedTuple):
    name: str
    targeted: bool = False


def get_attack_spec(name: str) -> AttackSpec:
    """Return the registry entry. A stored run may contain an unregistered attack, which is displayed by its name."""
    return ATTACKS.get(name) or AttackSpec(name=name, title=name, function=None, config_class="", threat_model=None)


def is_control(name: str) -> bool:
    return get_attack_spec(name).is_control


def format_attack_title(name: str) -> str:
    """Append an asterisk to the title of an unbounded attack."""
    spec = get_attack_spec(name)
    return spec.title if spec.is_bounded else f"{spec.title}*"


def format_attack_heading(attack: AttackKey) -> str:
    title = format_attack_title(attack.name)
    return title if is_control(attack.name) else f"{title} {'T' if attack.targeted else 'U'}"


def format_threat_model(name: str) -> str:
    return name.replace("_", "-")


def get_threat_model_title(name: str) -> str:
    return THREAT_MODELS.get(name, name)


def get_registry_index(name: str, registry: Iterable[str]) -> int:
    """Return the index of `name` in `registry`. An unregistered name sorts last."""
    return [*registry, name].index(name)


def sort_attacks(attacks: Iterable[AttackKey]) -> list[AttackKey]:
    """Return the distinct attacks: untargeted, then targeted, then the controls."""
    return sorted(
        set(attacks), key=lambda key: (is_control(key.name), key.targeted, get_registry_index(key.name, ATTACKS), key)
    )


def sort_attack_names(names: Iterable[str]) -> list[str]:
    return [attack.name for attack in sort_attacks(map(AttackKey, names))]


def sort_threat_models(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (get_registry_index(name, THREAT_MODELS), name))


def format_eps(eps: float) -> str:
    """Format a multiple of 0.25/255 as a fraction such as 8/255, unless it is a short decimal such as 0.2."""
    numerator = round(4 * MAX_LEVEL * eps) / 4
    if numerator and abs(MAX_LEVEL * eps - numerator) < 1e-5 and abs(eps - round(eps, 3)) > 1e-7:
        return f"{numerator:g}/{MAX_LEVEL}"
    return f"{eps:.7g}"


def format_config_value(key: str, text: str) -> str:
    """Format the serialized value of the dotted config `key` for display."""
    if not is_number(text) or text.isdigit():
        return text
    return format_eps(float(text)) if key.rpartition(".")[2] == "eps" else f"{float(text):.7g}"
