"""Scoped changes of torch's backend settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_BACKEND_ATTRIBUTES: dict[str, tuple[Any, str]] = {
    "deterministic": (torch.backends.cudnn, "deterministic"),
    "benchmark": (torch.backends.cudnn, "benchmark"),
    "cuda_precision": (torch.backends.cudnn, "fp32_precision"),  # the parent of the next two
    "conv_precision": (torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "matmul_precision": (torch.backends.cuda.matmul, "fp32_precision"),
}
_NO_TF32 = {"cuda_precision": "ieee", "conv_precision": "ieee", "matmul_precision": "ieee"}
_caller_settings: ContextVar[dict[str, Any] | None] = ContextVar("caller_settings", default=None)


@contextmanager
def use_deterministic_cudnn(device: torch.device) -> Iterator[None]:
    """On CUDA, disable cuDNN's nondeterministic algorithms and TF32, which convolutions use by default."""
    settings = {"deterministic": True, "benchmark": False, **_NO_TF32}
    with _override_backend_settings(settings if device.type == "cuda" else {}):
        yield


@contextmanager
def use_full_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast and, on CUDA, TF32 in convolutions and matrix products."""
    with (
        torch.autocast(device.type, enabled=False),
        _override_backend_settings(_NO_TF32 if device.type == "cuda" else {}),
    ):
        yield


@contextmanager
def use_caller_backend_settings() -> Iterator[None]:
    """Restore the backend settings that were in effect outside all enclosing contexts of this module."""
    with _override_backend_settings(_caller_settings.get() or {}):
        yield


@contextmanager
def _override_backend_settings(settings: dict[str, Any]) -> Iterator[None]:
    previous_settings = {name: getattr(*_BACKEND_ATTRIBUTES[name]) for name in settings}
    token = _caller_settings.set(previous_settings | (_caller_settings.get() or {}))
    try:
        _write_backend_settings(settings)
        yield
    finally:
        _write_backend_settings(previous_settings)
        _caller_settings.reset(token)


def _write_backend_settings(settings: dict[str, Any]) -> None:
    """Write only what differs, parent first: assigning to a precision stops it from inheriting its parent's."""
    for name, (backend, attribute) in _BACKEND_ATTRIBUTES.items():
        if name not in settings:
            continue
        if name == "cuda_precision":
            setattr(backend, attribute, "none")  # inherit torch.backends.fp32_precision if that has the value
        if getattr(backend, attribute) != settings[name]:
            setattr(backend, attribute, settings[name])
