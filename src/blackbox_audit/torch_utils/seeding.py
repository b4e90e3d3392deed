"""Derivation of seeds, and scoped seeding of the global generators."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def derive_seed(seed: int, name: str) -> int:
    """Derive an independent seed for `name`, so that a stage's random stream does not depend on other stages."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator))


def fork_device_rng(devices: Iterable[torch.device]) -> AbstractContextManager[None]:
    """Restore the state of torch's global generators for the CPU and `devices` on exit."""
    accelerators = list({device for device in devices if device.type != "cpu"})
    return torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda")


@contextmanager
def fork_and_seed_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for the CPU and `device`, and restore their state on exit."""
    with fork_device_rng([device]):
        seed_rng(seed, device)
        yield


def seed_rng(seed: int, device: torch.device) -> None:
    # torch.manual_seed would also reseed the devices that are unused, whose state is not restored.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
