"""The target class of each image in a targeted attack."""

import numpy as np
import torch

from blackbox_audit.data.dataset import Dataset


def list_target_classes(dataset: Dataset) -> np.ndarray:
    """Omit a class without images, such as 0 when the labels start at 1, because it would be an unreachable target."""
    label_tensors = [labels for labels in (dataset.train_labels, dataset.test_labels) if labels is not None]
    classes = torch.cat(label_tensors).unique().numpy(force=True)
    return classes if len(classes) > 1 else np.arange(dataset.num_classes)


def draw_targets(indices: np.ndarray, labels: np.ndarray, classes: np.ndarray, seed: int) -> np.ndarray:
    """Draw an incorrect class for each image, uniformly from the sorted `classes`, which must contain `labels`.

    It depends only on the image's index, its label and `seed`.
    """
    uniform_samples = np.random.default_rng(seed).random(indices.max() + 1)[indices]
    offsets = 1 + (uniform_samples * (len(classes) - 1)).astype(np.int64)
    return classes[(np.searchsorted(classes, labels) + offsets) % len(classes)]
