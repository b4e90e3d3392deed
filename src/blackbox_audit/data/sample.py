"""The subset of Fashion-MNIST that ships in the package, so that a first run needs no network."""

from pathlib import Path

import numpy as np
import torch

from blackbox_audit.data.dataset import Dataset

SAMPLE_FILE = Path(__file__).parent / "fmnist_sample" / "fmnist_sample.npz"


def load_sample() -> Dataset:
    """The first 12,000 training and 2,000 test images of Fashion-MNIST."""
    with np.load(SAMPLE_FILE) as arrays:
        return Dataset(
            train_images=torch.from_numpy(arrays["x_train"]),
            train_labels=torch.from_numpy(arrays["y_train"]),
            test_images=torch.from_numpy(arrays["x_test"]),
            test_labels=torch.from_numpy(arrays["y_test"]),
            class_names=tuple(arrays["class_names"].tolist()),
        )
