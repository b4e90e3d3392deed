"""Generate the Fashion-MNIST sample that ships in the package."""

import argparse
from pathlib import Path

import numpy as np

from blackbox_audit.data.sample import SAMPLE_FILE
from blackbox_audit.data.standard import load_standard_dataset

TRAIN_IMAGE_COUNT, TEST_IMAGE_COUNT = 12_000, 2_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a torchvision root; Fashion-MNIST is downloaded if missing")
    parser.add_argument("--output", type=Path, default=SAMPLE_FILE, help="default: the file in the package")
    arguments = parser.parse_args()

    dataset = load_standard_dataset("fmnist", arguments.root)
    assert dataset.train_labels is not None
    np.savez_compressed(
        arguments.output,
        x_train=dataset.train_images[:TRAIN_IMAGE_COUNT].numpy(),
        y_train=dataset.train_labels[:TRAIN_IMAGE_COUNT].numpy(),
        x_test=dataset.test_images[:TEST_IMAGE_COUNT].numpy(),
        y_test=dataset.test_labels[:TEST_IMAGE_COUNT].numpy(),
        class_names=np.array(dataset.class_names),
    )


if __name__ == "__main__":
    main()
