"""An in-memory dataset: tensors that are indexed to form batches."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from blackbox_audit.cache.digest import compute_tensor_digest


@dataclass(frozen=True, eq=False)
class Dataset:
    """Images are (N, C, H, W): uint8 on the 8-bit grid, or float32 in [0, 1]. Labels are int64."""

    train_images: Tensor
    train_labels: Tensor | None  # Only the built-in defenses and the pure adversary need them.
    test_images: Tensor
    test_labels: Tensor
    class_names: tuple[str, ...]
    # True if `test_images` was read for one run alone, which may then reorder it in place to avoid a second copy.
    owns_test_images: bool = False

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.test_images.shape[1:]
        return channels, height, width

    @cached_property
    def digest(self) -> str:
        tensors = [self.train_images, self.train_labels, self.test_images, self.test_labels]
        return compute_tensor_digest(
            torch.tensor(self.num_classes), *(tensor for tensor in tensors if tensor is not None)
        )

    def to(self, device: torch.device) -> "Dataset":
        return replace(
            self,
            train_images=self.train_images.to(device),
            train_labels=None if self.train_labels is None else self.train_labels.to(device),
            test_images=self.test_images.to(device),
            test_labels=self.test_labels.to(device),
        )
