import platform

import lightning_fabric
import pytest
import torch
from pytorch_lightning.accelerators import MPSAccelerator

from blackbox_audit.torch_utils.devices import select_device, select_precision


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"avx2": True, "avx512_f": True, "avx512_bf16": False}, "float32"),
        ({"avx2": True, "avx512_f": True, "avx512_bf16": True}, "bfloat16"),
        ({"neon": True}, "float32"),
    ],
)
def test_auto_precision_is_bfloat16_only_with_native_cpu_support(build_config, monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert select_precision(build_config().precision, torch.device("cpu")) == expected
    assert select_precision("float32", torch.device("cpu")) == "float32"


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "float32"), ((8, 0), "bfloat16"), ((9, 0), "bfloat16")])
def test_auto_precision_is_bfloat16_from_compute_capability_8(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert select_precision("auto", torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("processor", "disable_mps", "expected"), [("i386", "0", "cpu"), ("arm", "0", "mps"), ("arm", "1", "cpu")]
)
def test_auto_device_on_macos_matches_lightning(monkeypatch, request, processor, disable_mps, expected):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(platform, "processor", lambda: processor)
    monkeypatch.setenv("DISABLE_MPS", disable_mps)
    clear_cache = lightning_fabric.accelerators.MPSAccelerator.is_available.cache_clear
    clear_cache()
    request.addfinalizer(clear_cache)
    assert select_device("auto").type == expected
    assert MPSAccelerator.is_available() == (expected == "mps")
