"""The two datasets of the paper, read from a torchvision root. Missing files are downloaded."""

import warnings
from pathlib import Path
from typing import Literal

import torch
from torchvision.datasets import CIFAR10, FashionMNIST

from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.download import Archive, prepare_dataset_root

FMNIST_MD5_BY_FILE = {
    "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
    "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
    "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
}


def load_standard_dataset(name: Literal["fmnist", "cifar10"], root: Path) -> Dataset:
    loaders = {"fmnist": _load_fmnist, "cifar10": _load_cifar10}
    return loaders[name](Path(root).expanduser())


def _load_fmnist(root: Path) -> Dataset:
    archives = [
        Archive(f"{FashionMNIST.mirrors[0]}{name}.gz", f"FashionMNIST/raw/{name}.gz", {f"FashionMNIST/raw/{name}": md5})
        for name, md5 in FMNIST_MD5_BY_FILE.items()
    ]
    with prepare_dataset_root(archives, root) as data_root:
        train_set, test_set = FashionMNIST(data_root, train=True), FashionMNIST(data_root, train=False)
    return Dataset(
        train_set.data[:, None], train_set.targets, test_set.data[:, None], test_set.targets, tuple(train_set.classes)
    )


def _load_cifar10(root: Path) -> Dataset:
    files = [*CIFAR10.train_list, *CIFAR10.test_list, (CIFAR10.meta["filename"], CIFAR10.meta["md5"])]
    archive = Archive(CIFAR10.url, CIFAR10.filename, {f"{CIFAR10.base_folder}/{name}": md5 for name, md5 in files})
    with prepare_dataset_root([archive], root) as data_root, warnings.catch_warnings():
        # NumPy 2.4 warns about the dtype encoding in the original Python 2 pickles.
        warnings.filterwarnings("ignore", message=r"dtype\(\): align")
        train_set, test_set = CIFAR10(data_root, train=True), CIFAR10(data_root, train=False)
    return Dataset(
        train_images=torch.from_numpy(train_set.data).permute(0, 3, 1, 2).contiguous(),
        train_labels=torch.tensor(train_set.targets),
        test_images=torch.from_numpy(test_set.data).permute(0, 3, 1, 2).contiguous(),
        test_labels=torch.tensor(test_set.targets),
        class_names=tuple(train_set.classes),
    )
