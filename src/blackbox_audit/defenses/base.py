"""Base classes of the built-in defenses.

A defense consists of a module in this package and a YAML file in conf/defense/ that names it. The module defines:

- `Config`, a `BaseConfig` with the defense-specific keys of the YAML file;
- `build_defense(config, build_context) -> Defense`;
- optionally `validate_dataset(config, image_shape, num_classes)`, which raises `AuditError` for unsupported data.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.inference import predict_in_batches
from blackbox_audit.torch_utils.seeding import draw_seed


class Defense(nn.Module):
    """Maps float images (N, C, H, W) in [0, 1] to labels (N,), with NULL for a rejection. Called in eval mode."""

    max_batch_elements = 2**21  # Upper bound on `images.numel()` in one call from the oracle.

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()  # The only source of randomness in a prediction. The oracle seeds it.

    def create_device_generator(self, device: torch.device) -> torch.Generator:
        """Return a new generator on `device`, seeded from `self.generator`, for large random tensors."""
        return torch.Generator(device).manual_seed(draw_seed(self.generator))

    def compute_diagnostics(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        """Return defense-specific metrics on the clean test set. `images` may be uint8."""
        return {}

    def create_state_snapshot(self) -> Callable[[], None] | None:
        """Return a function that restores the current query history, or None if there is none to restore."""
        return None

    def discard_state_snapshot(self) -> None:
        """Undo the effect of any restore from `create_state_snapshot`."""

    def get_differentiable_model(self) -> nn.Module | None:
        """Return a module for white-box attacks, or None if the defense is randomized, quantized or rejects inputs.

        The module maps images to logits (N, num_classes) whose argmax is the defense's prediction.
        """
        return None


class ArgmaxDefense(Defense):
    """A defense that predicts the argmax of the logits of a deterministic, differentiable `network`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return predict_in_batches(self.network, images).argmax(1)

    def get_differentiable_model(self) -> nn.Module:
        return self.network
