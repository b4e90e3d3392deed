import pytest
import torch
from torch.backends import cudnn

from blackbox_audit.torch_utils.backends import use_caller_backend_settings, use_deterministic_cudnn, use_full_float32

CUDA = torch.device("cuda")


def read_backend_settings():
    return cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("allow_tf32", [True, False])
def test_caller_backend_settings_are_restored_inside_nested_overrides(allow_tf32):
    with cudnn.flags(enabled=True, benchmark=True, allow_tf32=allow_tf32):
        caller_settings = read_backend_settings()
        with use_deterministic_cudnn(CUDA), use_deterministic_cudnn(CUDA), use_full_float32(CUDA):
            assert read_backend_settings() == (True, False, "ieee", "ieee")
            with use_caller_backend_settings():
                assert read_backend_settings() == caller_settings
                assert cudnn.allow_tf32 == allow_tf32  # raises if the legacy flag and fp32_precision disagree
                with cudnn.flags(enabled=True, allow_tf32=not allow_tf32):
                    assert cudnn.allow_tf32 != allow_tf32
            assert read_backend_settings() == (True, False, "ieee", "ieee")
        assert read_backend_settings() == caller_settings


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_restored_precision_still_inherits_the_global_setting():
    with torch.backends.flags(fp32_precision="tf32"), use_full_float32(CUDA):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert not torch.backends.cuda.matmul.allow_tf32
    assert cudnn.allow_tf32
