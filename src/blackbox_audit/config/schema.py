"""The type and range of every config key. The defaults are in conf/."""

import fractions
import math
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.attacks.registry import ATTACKS, Mode
from blackbox_audit.config.adversary import AdversaryConfig
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.dataset import DatasetConfig, Family
from blackbox_audit.config.objective import ObjectiveConfig
from blackbox_audit.config.training import ClassifierConfig


def _parse_fraction(value: Any) -> Any:
    """Convert text such as "8/255" to a float."""
    if not isinstance(value, str):
        return value
    try:
        return float(fractions.Fraction(*map(fractions.Fraction, value.split("/"))))
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError("Input should be a finite number, or a fraction such as 8/255") from None


def _parse_pixel_distance(value: Any) -> Any:
    """Parse a fraction, and reject a distance above 1."""
    value = _parse_fraction(value)
    if isinstance(value, int | float) and 1 < value < math.inf:
        suggestion = f"{value:g}/255" if value in range(256) else "a fraction such as 8/255"
        raise ValueError(
            f"Input should be less than or equal to 1, because pixels are in [0, 1]; for 8-bit levels use {suggestion}"
        )
    return value


def _validate_attack_name(name: str) -> str:
    selectable_names = [spec.name for spec in ATTACKS.values() if spec.function and not spec.is_control]
    if name not in selectable_names:
        raise ValueError(f"Input should be {' or '.join(map(repr, selectable_names))}")
    return name


def _parse_adversary_config(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return resolve_name(get_adversary(str(values.get("name"))).config_class).model_validate(values)


PixelDistance = Annotated[float, Field(ge=0), BeforeValidator(_parse_pixel_distance)]
PositivePixelDistance = Annotated[float, Field(gt=0), BeforeValidator(_parse_pixel_distance)]
Scale = Literal["smoke", "laptop", "paper"]
WandbMode = Literal["offline", "online", "disabled"]
AttackName = Annotated[str, AfterValidator(_validate_attack_name)]


class DefenseConfig(BaseConfig):
    """The keys common to all defenses. The `Config` class of the defense's module validates the other keys."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(min_length=1, max_length=100)]
    module: Annotated[str, Field(pattern=r"^\w+$")]
    title: str
    paper: str | None
    mechanisms: tuple[str, ...]
    reported_on: tuple[Family, ...]
    # How a custom defense is called. Unlike `specific_values`, these enter neither settings_id nor a cache key.
    batch_size: PositiveInt | None = None
    max_retries: NonNegativeInt | None = None
    reset: str | None = None

    @property
    def specific_values(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class SearchConfig(BaseConfig):
    images: PositiveInt
    search_steps: PositiveInt
    steps: PositiveInt
    initial_constant: PositiveFloat
    step_size: PositiveFloat
    confidence: NonNegativeFloat
    beta: NonNegativeFloat
    warm_start: bool


class AttackConfig(BaseConfig):
    """The keys of conf/attack/all.yaml. Any other key is an attack's name, and its config class validates the value."""

    model_config = ConfigDict(extra="allow")

    name: str  # labels the stored config only
    suite: Literal["paper", "standard"]
    methods: tuple[AttackName, ...] | None
    modes: Annotated[tuple[Mode, ...], Field(min_length=1)]
    examples: Path | None
    images: PositiveInt
    steps: PositiveInt
    step_size: PixelDistance | None
    random_start: PixelDistance | None
    decay: NonNegativeFloat
    search: SearchConfig
    transfer_steps: PositiveInt
    queries: PositiveInt | None
    guided_queries: PositiveInt
    rays_queries: PositiveInt

    @property
    def is_standard_suite(self) -> bool:
        return self.suite == "standard" and self.methods is None

    @property
    def method_sections(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ProtocolConfig(BaseConfig):
    name: str
    batch_size: PositiveInt
    epochs: PositiveInt
    jacobian_sign: Literal[1, -1]
    clip_new_images: bool
    relabel: bool
    warm_start: bool
    eps: PositivePixelDistance
    fgsm_eps: PixelDistance
    step_size: PixelDistance
    random_start: PixelDistance


class ScaleConfig(BaseConfig):
    name: Scale
    train_images: PositiveInt | None
    test_images: PositiveInt | None


class LoggerConfig(BaseConfig):
    mode: WandbMode
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")]  # W&B's constraint on project names
    entity: str | None


class AuditConfig(BaseConfig):
    dataset: DatasetConfig
    defense: DefenseConfig
    adversary: Annotated[SerializeAsAny[AdversaryConfig], BeforeValidator(_parse_adversary_config)]
    attack: AttackConfig
    protocol: ProtocolConfig
    scale: ScaleConfig
    classifier: ClassifierConfig
    logger: LoggerConfig
    objective: ObjectiveConfig
    norm: Literal["linf", "l2"]
    eps: NonNegativeFloat | None
    seed: NonNegativeInt
    attack_seed: NonNegativeInt
    max_queries: NonNegativeInt | None
    max_total_queries: PositiveInt | None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    precision: Literal["auto", "float32", "bfloat16"]
    threads: PositiveInt | None
    cache_dir: Path | None
    progress: bool
    only_reported: bool

    @field_validator("eps", mode="before")
    @classmethod
    def parse_eps(cls, value: Any, info: ValidationInfo) -> Any:
        if info.data.get("norm") != "l2":
            return _parse_pixel_distance(value)
        if value is None:
            raise ValueError("norm=l2 has no standard budget. Set one, such as eps=0.5")
        return _parse_fraction(value)

    @property
    def effective_eps(self) -> float:
        return self.protocol.eps if self.eps is None else self.eps
