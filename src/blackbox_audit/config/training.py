"""Config sections of a training run and of a classifier."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from blackbox_audit.config.base import BaseConfig, Fraction, PositiveFraction


class TrainingConfig(BaseConfig):
    """The optimizer, learning rate schedule, regularization and data augmentation."""

    optimizer: Literal["adam", "adamw", "sgd"]
    learning_rate: PositiveFloat
    batch_size: PositiveInt
    epochs: PositiveInt
    min_steps: NonNegativeInt = 0
    schedule: Literal["constant", "one_cycle", "drops", "exponential"] = "constant"
    drops: tuple[tuple[NonNegativeInt, PositiveFloat], ...] = ()
    final_share: PositiveFraction = 1.0  # final learning rate of the exponential schedule, over learning_rate
    momentum: Fraction = 0.9
    weight_penalty: NonNegativeFloat = 0.0  # for adamw, the decoupled weight decay of all parameters
    penalise_dense: bool = False
    flip: bool = False
    shift: NonNegativeInt = 0


class ClassifierConfig(BaseConfig):
    network: Literal["small", "vgg16", "resnet56"]
    width: PositiveInt | None
    recipe: TrainingConfig
