"""Shuffled, augmented batches from tensors that are already on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from blackbox_audit.torch_utils.affine import augment_images
from blackbox_audit.torch_utils.images import to_float_images


@dataclass(frozen=True)
class BatchIterator:
    """Each iteration is one epoch, and draws from torch's global generator."""

    images: Tensor
    labels: Tensor
    batch_size: int
    flip: bool = False
    max_shift: int = 0

    def __len__(self) -> int:
        full_batch_count, remainder = divmod(len(self.images), self.batch_size)
        # BatchNorm cannot train on one image, so a last batch of size 1 is dropped.
        return max(full_batch_count + (remainder > 1), 1)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        permutation = torch.randperm(len(self.images), device=self.images.device)
        for indices in permutation.split(self.batch_size)[: len(self)]:
            images = augment_images(to_float_images(self.images[indices]), self.flip, self.max_shift)
            yield images, self.labels[indices]
