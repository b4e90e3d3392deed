"""The defenses that a config names, and the modules that define them."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.loading import load_builtin_defense_config, load_default_max_retries, validate_config
from blackbox_audit.config.schema import AuditConfig, DefenseConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import custom
from blackbox_audit.defenses.user_code import UserFunction, load_user_function, unload_user_modules
from blackbox_audit.errors import AuditError

if TYPE_CHECKING:
    from blackbox_audit.oracle.defense_cache import UserDefenseCache

_RENAMED_HOOKS = {"Settings": "Config", "build": "build_defense", "check": "validate_dataset"}


@dataclass(frozen=True)
class DefenseSpec:
    """A defense to evaluate."""

    config: DefenseConfig
    is_baseline: bool = False
    user_function: UserFunction | None = None  # None for a built-in defense
    cache: "UserDefenseCache | None" = None

    @property
    def digest(self) -> str | None:
        """The cache key of a custom defense. None disables caching."""
        return self.cache.directory.name if self.cache else None

    @property
    def cache_directory(self) -> Path | None:
        return self.cache.directory if self.cache else None


def load_defense_specs(config: AuditConfig) -> list[DefenseSpec]:
    """Return the defense that `config` names, followed by its baseline."""
    defense = config.defense
    specific_config = parse_defense_config(defense)
    if isinstance(specific_config, custom.Config):
        unload_user_modules()
        user_function = load_user_function(
            specific_config.function, specific_config.arguments, "defense.function", defense.reset
        )
        baseline_name = specific_config.baseline
        baseline = load_user_function(baseline_name, {}, "defense.baseline") if baseline_name else None
        return build_custom_defense_specs(defense, user_function, baseline)
    if keys := [key for key in ("batch_size", "max_retries", "reset") if getattr(defense, key) is not None]:
        raise AuditError(f"defense.{keys[0]}: this key applies only to defense=custom.")
    if defense.module == "vanilla":
        return [DefenseSpec(defense, is_baseline=True)]
    if defense.name == "vanilla":
        raise AuditError("defense.name: vanilla is the name of the baseline. Choose another name.")
    return [DefenseSpec(defense), DefenseSpec(load_builtin_defense_config("vanilla", config), is_baseline=True)]


def build_custom_defense_specs(
    defense: DefenseConfig, user_function: UserFunction, baseline: UserFunction | None
) -> list[DefenseSpec]:
    specific_config = validate_config(custom.Config, defense.specific_values, ("defense",))
    if defense.max_retries is None:
        defense = defense.model_copy(update={"max_retries": load_default_max_retries()})
    if defense.name == defense.title == "custom":
        defense = defense.model_copy(
            update={"title": custom.get_callable_name(user_function.function) or defense.title}
        )
    if baseline is None:
        return [DefenseSpec(defense, user_function=user_function)]
    if defense.name == "baseline":
        raise AuditError("defense.name: baseline is the name of the undefended model. Choose another name.")
    baseline_values: dict[str, Any] = {
        "name": "baseline",
        "title": "Baseline",
        "function": specific_config.baseline,
        "arguments": {},
        "baseline": None,
        "reset": None,
    }
    baseline_config = defense.model_copy(update=baseline_values)
    return [
        DefenseSpec(defense, user_function=user_function),
        DefenseSpec(baseline_config, is_baseline=True, user_function=baseline),
    ]


def parse_defense_config(defense: DefenseConfig) -> BaseConfig:
    return validate_config(import_defense_module(defense.module).Config, defense.specific_values, ("defense",))


def validate_dataset(spec: DefenseSpec, dataset: Dataset) -> None:
    if validate := getattr(import_defense_module(spec.config.module), "validate_dataset", None):
        validate(parse_defense_config(spec.config), dataset.image_shape, dataset.num_classes)


def import_defense_module(name: str) -> ModuleType:
    qualified_name = f"blackbox_audit.defenses.{name}"
    try:
        module = import_module(qualified_name)
    except ModuleNotFoundError as error:
        if error.name != qualified_name:
            raise
        raise AuditError(f"defense.module: there is no module {qualified_name}.") from None
    renames = [
        f"{old_name} to {new_name}" for old_name, new_name in _RENAMED_HOOKS.items() if hasattr(module, old_name)
    ]
    if renames:
        raise AuditError(f"defense.module: {qualified_name} defines obsolete hooks. Rename {', '.join(renames)}.")
    required_hooks = ("Config",) if module is custom else ("Config", "build_defense")
    if missing_hooks := [hook for hook in required_hooks if not hasattr(module, hook)]:
        raise AuditError(f"defense.module: {qualified_name} does not define {' or '.join(missing_hooks)}.")
    return module
