"""Sampling of transform parameters for a batch of images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from blackbox_audit.torch_utils.seeding import draw_seed


@dataclass(frozen=True)
class ParameterSampler:
    """Each sample has one row of the given `shape` per image.

    Samples are drawn on the CPU and moved to the images' device, so that a seed gives equal parameters on all devices.
    """

    images: Tensor
    generator: torch.Generator

    @property
    def channels(self) -> int:
        return self.images.shape[1]

    @property
    def height(self) -> int:
        return self.images.shape[2]

    @property
    def width(self) -> int:
        return self.images.shape[3]

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(self.images), *shape).uniform_(low, high, generator=self.generator).to(self.images)

    def sample_normal(self, std: float, *shape: int) -> Tensor:
        return torch.empty(len(self.images), *shape).normal_(0, std, generator=self.generator).to(self.images)

    def sample_integer(self, low: int, high: int, *shape: int) -> Tensor:
        """Sample integers uniformly from [`low`, `high`], both bounds included."""
        samples = torch.randint(low, high + 1, (len(self.images), *shape), generator=self.generator)
        return samples.to(self.images.device)

    def sample_rounded_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        """Round a uniform sample. With integer bounds, each bound has half the probability of an interior value."""
        return self.sample_uniform(low, high, *shape).round().long()

    def sample_bernoulli(self) -> Tensor:
        return self.sample_integer(0, 1).bool()

    def sample_seed(self) -> int:
        """Return one seed for the entire batch."""
        return draw_seed(self.generator)

    def tie_channels_randomly(self, parameter: Tensor) -> Tensor:
        """With probability 0.5 per image, copy the first channel's value of `parameter` to all channels."""
        return torch.where(self.sample_bernoulli()[:, None], parameter[:, :1], parameter)

    def expand_to_channels(self, parameter: Tensor) -> Tensor:
        return parameter[:, None].expand(-1, self.channels)
