"""Audit a scikit-learn classifier, which is not differentiable. Requires scikit-learn."""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from torch import Tensor

from blackbox_audit import audit
from blackbox_audit.data.sample import load_sample

dataset = load_sample()
forest = ExtraTreesClassifier(50, random_state=0).fit(dataset.train_images.flatten(1) / 255, dataset.train_labels)


def predict_labels(images: Tensor) -> np.ndarray:
    return forest.predict(images.flatten(1).numpy())


if __name__ == "__main__":
    print(
        audit(
            predict_labels,
            dataset.train_images,
            dataset.test_images,
            dataset.test_labels,
            eps=0.1,
            attacks=["transfer"],
        )
    )
