"""The config section of each adversary."""

from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from blackbox_audit.config.base import BaseConfig, Fraction, PositiveFraction
from blackbox_audit.config.training import TrainingConfig


class AdversaryConfig(BaseConfig):
    name: str
    images: PositiveInt
    data_fraction: PositiveFraction
    width: PositiveInt
    recipe: TrainingConfig

    @property
    def has_surrogates(self) -> bool:
        return True

    @property
    def user_surrogate_names(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def compute_max_query_count(self, image_count: int) -> int:
        """Return the maximum number of queries, starting from `image_count` images."""


class PureConfig(AdversaryConfig):
    def compute_max_query_count(self, image_count: int) -> int:
        return 0


class AdaptiveConfig(AdversaryConfig):
    rounds: Annotated[int, Field(ge=1, le=12)]
    jacobian_step: Fraction
    jacobian_sign: Literal[1, -1]
    clip_new_images: bool
    relabel: bool

    def compute_max_query_count(self, image_count: int) -> int:
        return image_count * count_queries_per_image(self.rounds, self.relabel)


def count_queries_per_image(round_count: int, relabel: bool) -> int:
    """Each round of the adaptive adversary doubles its images. With `relabel` it queries them all again."""
    return 2**round_count - 1 if relabel else 2 ** (round_count - 1)


class StrongConfig(AdversaryConfig):
    rounds: Annotated[int, Field(ge=1, le=8)]
    copies: tuple[Literal["cnn", "mlp", "row_cnn", "robust_cnn"], ...]
    robust_radius: NonNegativeFloat
    surrogates: tuple[str, ...]
    learn_rejections: bool
    probe_reach: NonNegativeFloat
    probe_steps: NonNegativeInt
    final_epochs: PositiveInt
    fine_tune_matching: bool
    fine_tuning: TrainingConfig

    @property
    def has_surrogates(self) -> bool:
        return bool(self.copies or self.surrogates)

    @property
    def user_surrogate_names(self) -> tuple[str, ...]:
        return self.surrogates

    def compute_max_query_count(self, image_count: int) -> int:
        return image_count * (8 if self.rounds > 1 else 1)  # 8 is the adaptive adversary's maximum with rounds=4
