"""The command-line options that all sections share."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Options:
    quick: bool
    repeat_count: int
    baselines: tuple[str, ...]
    bfloat16: bool
    device: torch.device
    cifar10_root: Path | None
    image_count: int | None

    def select_size(self, full_size: int, quick_size: int, cuda_size: int | None = None) -> int:
        """`cuda_size` replaces `full_size` on a GPU, which a CPU's workload would not saturate."""
        if self.quick:
            return quick_size
        return cuda_size if cuda_size and self.device.type == "cuda" else full_size
