"""Runs a Lightning trainer without its side effects on the process."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pytorch_lightning.utilities.seed import isolate_rng


@contextmanager
def isolate_lightning() -> Iterator[None]:
    """Suppress Lightning's output, restore the random state, and propagate Ctrl-C as `KeyboardInterrupt`."""
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        # If the caller has used seed_everything, fit reseeds Python and NumPy too.
        with _suppress_output(), isolate_rng(include_cuda=False), torch.inference_mode(False), torch.enable_grad():
            yield
    except SystemExit as error:
        # Lightning converts Ctrl-C to sys.exit and ignores every later SIGINT, even in a notebook.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, sigint_handler)
        raise KeyboardInterrupt from None


@contextmanager
def _suppress_output() -> Iterator[None]:
    packages = "pytorch_lightning", "lightning_fabric"
    names = [*(f"{package}.utilities.rank_zero" for package in packages), "lightning_fabric.accelerators.cuda"]
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="|".join(packages))
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
