"""Validation of the arguments of an attack."""

import math

from torch import Tensor


def validate_inputs(images: Tensor, labels: Tensor) -> None:
    """Require a float batch `images` (N, C, H, W) in [0, 1], and `labels` to contain one class index per image."""
    if not isinstance(images, Tensor) or not isinstance(labels, Tensor):
        raise ValueError(f"images and labels must be tensors, got {type(images).__name__} and {type(labels).__name__}")
    if images.ndim != 4 or not images.is_floating_point():
        raise ValueError(f"images must be a float tensor (N, C, H, W), got {images.dtype} {tuple(images.shape)}")
    if labels.shape != (len(images),) or labels.is_floating_point():
        raise ValueError(f"labels must be {len(images)} integers, got {labels.dtype} {tuple(labels.shape)}")
    if len(images) == 0:
        return
    min_pixel, max_pixel = images.detach().amin().item(), images.detach().amax().item()
    if not 0 <= min_pixel <= max_pixel <= 1:
        raise ValueError(
            f"images must lie in [0, 1], but they span [{min_pixel:.7g}, {max_pixel:.7g}]; "
            "put any normalization inside the model"
        )
    if labels.min() < 0:
        raise ValueError(f"labels must be class indices, got {labels.min().item()}")


def validate_minimum(minimum: float, **parameters: float) -> None:
    """Require each of `parameters` to be a finite number of at least `minimum`."""
    for name, value in parameters.items():
        if isinstance(value, str) or not minimum <= value < math.inf:
            raise ValueError(f"{name} must be a finite number of at least {minimum}, got {value!r}")


def validate_pixel_scale(**parameters: float) -> None:
    """Require each of `parameters`, which are L-infinity distances, to be on the images' scale of [0, 1]."""
    validate_minimum(0, **parameters)
    for name, value in parameters.items():
        if value > 1:
            raise ValueError(
                f"{name} must be at most 1, because images lie in [0, 1]; got {value:g}. Did you mean {value:g}/255?"
            )
