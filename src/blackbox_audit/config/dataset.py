"""The `dataset` config section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from blackbox_audit.config.base import BaseConfig

Family = Literal["fmnist", "cifar10"]


def _expand_square_size(image_size: Any) -> Any:
    if isinstance(image_size, int):
        return image_size, image_size
    if not isinstance(image_size, list | tuple) or len(image_size) != 2:
        raise ValueError("Expected an integer or [height, width]")
    return image_size


class DatasetConfig(BaseConfig):
    name: Literal["fmnist_sample", "fmnist", "cifar10", "custom"]
    family: Family | None
    root: Path | None
    split: Literal["test", "validation"]
    image_size: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_expand_square_size)] | None = None
