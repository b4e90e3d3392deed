"""Estimate the training time of scale=paper on this machine: `python -m benchmarks.paper_scale [--images N]`.

Each network is trained for one epoch on random images with the paper's recipe, and its throughput is extrapolated.
"""

import argparse
from functools import partial

import torch
from torch import nn

from benchmarks.libraries import CLASS_COUNT
from benchmarks.table import print_header, print_row
from benchmarks.trials import measure_seconds
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.loading import compose_config, parse_audit_config
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.devices import select_device
from blackbox_audit.training.trainer import TensorDataModule, train_model

IMAGE_SHAPES = {"fmnist": (1, 28, 28), "cifar10": (3, 32, 32)}


def measure_images_per_second(
    network: nn.Module, recipe: TrainingConfig, image_shape: tuple[int, ...], image_count: int, device: torch.device
) -> float:
    images = torch.rand(image_count, *image_shape, device=device)
    labels = torch.randint(CLASS_COUNT, (image_count,), device=device)
    one_epoch_recipe = recipe.model_copy(update={"epochs": 1})
    for subset_size in (recipe.batch_size, image_count):  # The first iteration is a warm-up.
        data_module = TensorDataModule(images[:subset_size], labels[:subset_size], one_epoch_recipe)
        seconds, _ = measure_seconds(partial(train_model, StageContext(device=device), network, data_module), device)
    return image_count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024, help="the number of images in each timed epoch")
    image_count = parser.parse_args().images
    print_header(["dataset", "network", "image passes", "images per second", "hours"])
    for dataset_name, image_shape in IMAGE_SHAPES.items():
        choices = {"dataset": dataset_name, "adversary": "adaptive", "scale": "paper"}
        config = parse_audit_config(compose_config(choices, {}))
        classifier, adversary, device = config.classifier, config.adversary, select_device(config.device)
        # The adversary starts from the whole training set, and doubles it in each round.
        surrogate = SyntheticCNN(image_shape, CLASS_COUNT, adversary.width)
        training_runs = [
            (classifier.network, build_classifier(classifier, image_shape, CLASS_COUNT), classifier.recipe, 1),
            ("adaptive surrogate", surrogate, adversary.recipe, 2**adversary.rounds - 1),
        ]
        for name, network, recipe, dataset_multiple in training_runs:
            pass_count = recipe.epochs * dataset_multiple * adversary.images
            throughput = measure_images_per_second(network, recipe, image_shape, image_count, device)
            hours = pass_count / throughput / 3600
            print_row([dataset_name, name, f"{pass_count:,}", f"{throughput:.0f}", f"{hours:.1f}"])


if __name__ == "__main__":
    main()
