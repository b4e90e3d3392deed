"""Composition of the YAML files, and validation of the result. Importing no torch keeps config errors fast."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any, cast, get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from blackbox_audit.attacks.registry import ATTACKS
from blackbox_audit.config.dataset import Family
from blackbox_audit.config.plan import plan_attacks, select_attacks
from blackbox_audit.config.schema import AuditConfig, DefenseConfig, Scale
from blackbox_audit.errors import AuditError

MAX_SMALL_IMAGE_PIXELS = 96 * 96
SIZES = {"small", "large"}
SCALES = set(get_args(Scale))
FAMILIES = set(get_args(Family))
CONF = files("blackbox_audit.conf")


def parse_audit_config(composed_config: DictConfig, image_shape: Sequence[int] = (1, 28, 28)) -> AuditConfig:
    """Validate a composed config. `image_shape` selects the defaults for custom data."""
    values = resolve_config(cast(DictConfig, OmegaConf.merge({"attack": _load_method_defaults()}, composed_config)))
    channels, height, width = image_shape
    size = "large" if height * width > MAX_SMALL_IMAGE_PIXELS else "small"
    family = values["dataset"]["family"] or ("fmnist" if channels == 1 else "cifar10")
    values["dataset"]["family"] = family
    config = validate_config(AuditConfig, _select_table_entries(values, values["scale"]["name"], family, size))
    if not (config.adversary.has_surrogates or config.attack.is_standard_suite) and any(
        spec.requires_surrogates for spec in select_attacks(config)
    ):
        # Large images have no surrogate by default, but an attack that the user selected must still run.
        values["adversary"]["copies"] = _select_table_entries(values["adversary"]["copies"], config.scale.name, family)
        config = validate_config(AuditConfig, _select_table_entries(values, config.scale.name, family, size))
    if config.dataset.name == "custom" and config.eps is None:
        raise AuditError("eps: custom data has no default budget. Set one, such as eps=8/255 (pixels are in [0, 1]).")
    if (config.dataset.name == "fmnist_sample") != (config.dataset.root is None):
        raise AuditError("dataset.root: required for fmnist, cifar10 and custom, and must be null for fmnist_sample.")
    if config.classifier.network == "small" and config.classifier.width is None:
        raise AuditError("classifier.width: required for classifier.network=small, got null.")
    _validate_method_sections(config)
    plan_attacks(config)
    return config


def resolve_config(config: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise AuditError(f"{error.full_key}: this key has no default. Set it with {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise AuditError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def validate_config[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], prefix: tuple[str, ...] = ()
) -> Model:
    """Parse `values` as `model`, or raise an AuditError with one line per invalid key, each starting with `prefix`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        lines = []
        for error_detail in error.errors():
            key = ".".join([*prefix, *map(str, error_detail["loc"])])
            reason = "There is no such key" if error_detail["type"] == "extra_forbidden" else error_detail["msg"]
            actual = "" if isinstance(error_detail["input"], dict) else f" (got {error_detail['input']!r})"
            lines.append(f"{key}: {reason.removeprefix('Value error, ')}{actual}.")
        raise AuditError("\n".join(lines)) from None


def compose_config(choices: Mapping[str, str], overrides: Mapping[str, Any]) -> DictConfig:
    """Compose the config as Hydra does, but with OmegaConf only, so that it works inside another Hydra application."""
    config = _read_yaml("config.yaml")
    for entry in resolve_config(OmegaConf.masked_copy(config, "defaults"))["defaults"]:
        if isinstance(entry, dict):
            for group, default in entry.items():
                if "hydra/" not in group:
                    config[group] = _load_group_option(group, choices.get(group, default))
    del config["defaults"]
    config.merge_with(_read_yaml("classifier.yaml"))
    for key, value in overrides.items():
        OmegaConf.update(config, key, value)
    return config


def load_builtin_defense_config(name: str, config: AuditConfig) -> DefenseConfig:
    """Load the defaults of the built-in defense `name`, for the scale and the dataset family of `config`."""
    values = resolve_config(_load_group_option("defense", name))
    values = _select_table_entries(values, config.scale.name, str(config.dataset.family))
    return validate_config(DefenseConfig, values, ("defense",))


def load_default_max_retries() -> int:
    return _load_group_option("defense", "custom").max_retries


def list_group_options(group: str) -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in (CONF / group).iterdir() if path.name.endswith(".yaml"))


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        flat_values |= (
            flatten_config(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat_values


@cache
def _load_method_defaults() -> dict[str, Any]:
    """Load `attack.<name>` from each conf/attack/<name>.yaml, so that `attack.methods` can select any attack."""
    options = {name: _read_yaml(f"attack/{name}.yaml") for name in list_group_options("attack") if name in ATTACKS}
    return {name: option[name] for name, option in options.items() if name in option}


def _validate_method_sections(config: AuditConfig) -> None:
    sections = config.attack.method_sections
    if unknown_keys := [key for key in sections if key not in ATTACKS]:
        raise AuditError("\n".join(f"attack.{key}: There is no such key." for key in unknown_keys))
    for spec in select_attacks(config):
        validate_config(resolve_name(spec.config_class), sections.get(spec.name, {}), ("attack", spec.name))


def _load_group_option(group: str, name: str) -> DictConfig:
    if name not in list_group_options(group):
        raise AuditError(f"{group}: there is no {name!r}. Choose from {', '.join(list_group_options(group))}.")
    option = _read_yaml(f"{group}/{name}.yaml")
    bases = [_load_group_option(group, base) for base in option.pop("defaults", []) if base != "_self_"]
    return cast(DictConfig, OmegaConf.merge(*bases, option))


def _read_yaml(name: str) -> DictConfig:
    return cast(DictConfig, OmegaConf.create((CONF / name).read_text(encoding="utf-8")))


def _select_table_entries(value: Any, scale: str, family: str, size: str = "small") -> Any:
    """Recursively replace each mapping keyed by scale, dataset family or image size with the selected entry."""
    if not isinstance(value, dict):
        return value
    for names, name in ((SCALES, scale), (FAMILIES, family), (SIZES, size)):
        if value.keys() == names and name in names:
            return _select_table_entries(value[name], scale, family, size)
    return {key: _select_table_entries(item, scale, family, size) for key, item in value.items()}
