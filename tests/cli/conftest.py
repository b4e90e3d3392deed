import numpy as np
import pytest

DEFENSE_SOURCE = """
import os, signal

def defend(images, threshold=0.5, kill=False):
    if kill:
        os.kill(os.getpid(), signal.SIGKILL)
    return (images.mean((1, 2, 3)) > threshold).long()
"""


@pytest.fixture
def threshold_defense_overrides(tmp_path):
    """The overrides of a run without training: RayS against a threshold on the mean intensity."""
    labels = np.arange(40) % 2
    intensities = 64 + 128 * labels + np.arange(40) // 2
    images = np.broadcast_to(intensities.astype(np.uint8).reshape(-1, 1, 1), (40, 16, 16))
    train_images, train_labels = np.tile(images, (5, 1, 1)), np.tile(labels, 5)
    train_images[:, 0, 0] = np.arange(len(train_images)) % 50  # No training image equals a test image.
    np.savez(tmp_path / "data.npz", x_train=train_images, y_train=train_labels, x_test=images, y_test=labels)
    (tmp_path / "threshold.py").write_text(DEFENSE_SOURCE)
    return [
        *("dataset=custom", f"dataset.root={tmp_path / 'data.npz'}", "eps=0.1", "attack=rays"),
        *("defense=custom", f"defense.function={tmp_path / 'threshold.py'}:defend"),
    ]
