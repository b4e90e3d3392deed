"""Eval mode and constant weights for a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.seeding import fork_device_rng

StateDict = dict[str, Tensor]


@contextmanager
def freeze_models(*models: nn.Module) -> Iterator[None]:
    """Set eval mode, freeze the parameters and enable autograd. Restore all three and the RNG state on exit."""
    weights = [weight for model in models for weight in model.parameters()]
    trainable_weights = [weight for weight in weights if weight.requires_grad]
    try:
        for weight in trainable_weights:
            weight.requires_grad_(False)
        with (
            use_eval_mode(models),
            fork_device_rng(weight.device for weight in weights),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    finally:
        for weight in trainable_weights:
            weight.requires_grad_(True)


@contextmanager
def use_eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Unlike `freeze_models`, keep `requires_grad`, which a defense that adapts its weights at test time needs."""
    modes = [(submodule, submodule.training) for module in modules for submodule in module.modules()]
    try:
        for module in modules:
            with suppress(NotImplementedError):  # The mode of an exported module is fixed.
                module.eval()
        yield
    finally:
        for submodule, training in modes:
            submodule.training = training


def load_frozen_model(network: nn.Module, weights: StateDict, device: torch.device) -> nn.Module:
    """Load `weights` into `network`, and return it on `device`, frozen and in eval mode."""
    network.load_state_dict(weights)
    return network.to(device).eval().requires_grad_(False)
