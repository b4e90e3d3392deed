"""The order in which images are drawn from user data, which is often sorted by class."""

import numpy as np
import torch
from torch import Tensor


def compute_representative_order(labels: Tensor | None, image_count: int) -> Tensor:
    """A fixed permutation of range(image_count), on the CPU, of which every prefix is an unbiased sample.

    With `labels`, every prefix is stratified by class. Pass None for images whose labels are optional, so that
    supplying the labels does not change which images are selected.
    """
    generator = np.random.RandomState(0)  # NumPy guarantees this generator's stream across versions.
    shuffled_indices = generator.permutation(image_count)
    if labels is None:
        return torch.from_numpy(shuffled_indices).long()

    shuffled_labels = labels.cpu().numpy()[shuffled_indices]
    sort_keys = np.empty(image_count)
    for label in np.unique(shuffled_labels):
        (class_indices,) = np.nonzero(shuffled_labels == label)
        class_size = len(class_indices)
        # A class of n images gets one sort key in each of the n equal subintervals of [0, 1).
        sort_keys[class_indices] = (np.arange(class_size) + generator.random_sample(class_size)) / class_size
    return torch.from_numpy(shuffled_indices[sort_keys.argsort(kind="stable")]).long()


def sample_indices(image_count: int, sample_size: int) -> Tensor:
    """The first `sample_size` indices of the unlabeled order, arranged so that the sample's own order restores them.

    A run therefore selects the same images from the sample as from all `image_count` images.
    """
    indices = torch.empty(sample_size, dtype=torch.long)
    indices[compute_representative_order(None, sample_size)] = compute_representative_order(None, image_count)[
        :sample_size
    ]
    return indices
