"""Selection of the device and the precision."""

import os
import platform

import torch

from blackbox_audit.errors import AuditError


def select_device(name: str) -> torch.device:
    """Resolve `name`. `auto` follows Lightning's order (MPS, CUDA, CPU) without the slow import of Lightning."""
    device_counts = {"mps": int(_is_mps_supported()), "cuda": torch.cuda.device_count(), "cpu": 1}
    if name == "auto":
        name = next(device_type for device_type, device_count in device_counts.items() if device_count)
    device = torch.device(name)
    if (device.index or 0) >= device_counts[device.type]:
        raise AuditError(f"device: this machine has no {name}. Use device=auto or device=cpu.")
    return device if device.type == "cpu" else torch.device(device.type, device.index or 0)


def _is_mps_supported() -> bool:
    """Apply the conditions of Lightning's `MPSAccelerator.is_available`, which excludes Intel Macs."""
    is_enabled = os.getenv("DISABLE_MPS") != "1"
    return is_enabled and torch.backends.mps.is_available() and platform.processor() in ("arm", "arm64")


def select_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` to bfloat16 if `device` supports it natively, and to float32 otherwise."""
    if name != "auto":
        return name
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_native_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if has_native_bfloat16 else "float32"
