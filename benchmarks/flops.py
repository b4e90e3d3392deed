"""The device's measured peak FLOP/s, and the FLOP count of a model."""

from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.trials import measure_seconds


@cache
def measure_peak_flops(device: torch.device) -> float:
    """The highest rate of two float32 matrix products and a convolution: the fastest kernel depends on the device."""
    scale = 4 if device.type == "cuda" else 1
    matrices = [torch.rand(scale * size, scale * size, device=device) for size in (1024, 2048)]
    feature_maps, filters = (
        torch.rand(shape, device=device).to(memory_format=torch.channels_last)
        for shape in ((64 * scale**3, 128, 18, 18), (128, 128, 3, 3))
    )
    kernels = [
        *(partial(torch.mm, matrix, matrix) for matrix in matrices),
        partial(torch.conv2d, feature_maps, filters),
    ]
    rates = []
    for kernel in kernels:
        with FlopCounterMode(display=False) as counter:
            kernel()
        rates.append(counter.get_total_flops() / min(measure_seconds(kernel, device)[0] for _ in range(6)))
    return max(rates)


def count_forward_flops(plain_model: nn.Module, images: Tensor) -> int:
    """One image's forward pass by direct convolution. The input gradient and the weight gradient each cost the same."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        plain_model(images[:1])
    return counter.get_total_flops()
