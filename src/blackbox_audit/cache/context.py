"""The seed, device, precision and logging that a stage receives besides its arguments."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

Metrics = dict[str, float]


@dataclass(frozen=True)
class StageContext:
    name: str = ""
    seed: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    precision: str = "float32"
    checkpoint_directory: Path | None = None  # Kept after a crash, and deleted when the stage finishes.
    log: Callable[[Metrics], None] = lambda metrics: None
    show_progress: bool = False

    def autocast(self, enabled: bool = True) -> torch.autocast:
        # Autocast's cache would retain a cast copy of every input that requires a gradient until the block exits.
        is_bfloat16 = enabled and self.precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False)

    def create_progress_bar(self, total: int, task: str = "") -> tqdm:
        return tqdm(
            total=total,
            desc=f"{self.name}, {task}" if task else self.name,
            bar_format="{desc} {percentage:3.0f}% |{bar:20}| {elapsed} elapsed, {remaining} remaining",
            disable=not self.show_progress,
            leave=False,
            delay=0.5,
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file retains every refresh.
        )
