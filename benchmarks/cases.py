"""The images and the trained models that all implementations receive."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from benchmarks.libraries import CLASS_COUNT
from benchmarks.options import Options
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.sample import load_sample
from blackbox_audit.data.standard import load_standard_dataset
from blackbox_audit.models.classifiers import SmallCNN
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng
from blackbox_audit.training.trainer import TensorDataModule, train_model

CACHE_DIRECTORY = Path(__file__).parents[1] / "outputs" / "benchmarks"


@dataclass(frozen=True)
class BenchmarkCase:
    name: str
    dataset: Dataset
    eps: float
    options: Options

    def load_synthetic_model(self) -> nn.Module:
        """The network of Table A3, trained on the true labels."""
        return self.load_trained_model(
            "synthetic", partial(SyntheticCNN, self.dataset.image_shape, CLASS_COUNT), 1e-3, 1
        )

    def load_vanilla_classifier(self) -> nn.Module:
        return self.load_trained_model("vanilla", partial(SmallCNN, self.dataset.image_shape, CLASS_COUNT, 16), 3e-3, 3)

    def get_test_set(self, image_count: int) -> tuple[Tensor, Tensor]:
        """The first `image_count` test images and labels on the device, repeated if the test set is smaller."""
        indices = torch.arange(image_count) % len(self.dataset.test_images)
        images, labels = to_float_images(self.dataset.test_images[indices]), self.dataset.test_labels[indices]
        return images.to(self.options.device), labels.to(self.options.device)

    def load_trained_model(
        self, model_name: str, build_model: Callable[[], nn.Module], learning_rate: float, epochs: int
    ) -> nn.Module:
        """The model on the device, in eval mode. It is trained only if `CACHE_DIRECTORY` lacks its weights."""
        device = self.options.device
        image_count = min(self.options.select_size(12_000, quick_size=1500), len(self.dataset.train_images))
        weights_file = CACHE_DIRECTORY / f"{model_name}-{image_count}-{self.dataset.digest[:12]}.pt"
        with fork_and_seed_rng(0, device):
            model = build_model()
            if not weights_file.exists():
                recipe = TrainingConfig(
                    optimizer="adam", learning_rate=learning_rate, batch_size=32, epochs=epochs, schedule="one_cycle"
                )
                images, labels = self.dataset.train_images[:image_count], self.dataset.train_labels[:image_count]
                data_module = TensorDataModule(images.to(device), labels.to(device), recipe)
                train_model(StageContext(device=device), model, data_module)
                CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
                torch.save(model.state_dict(), weights_file)
            model = build_model()  # Training may have changed the memory format.
        model.load_state_dict(torch.load(weights_file, map_location="cpu"))
        return model.to(device).eval()


@cache
def load_grayscale_case(options: Options) -> BenchmarkCase:
    return BenchmarkCase("Fashion-MNIST", load_sample(), 0.15, options)


def load_rgb_case(options: Options) -> BenchmarkCase:
    if options.cifar10_root:
        return BenchmarkCase("CIFAR-10", load_standard_dataset("cifar10", options.cifar10_root), 0.05, options)
    dataset = load_grayscale_case(options).dataset
    dataset = replace(
        dataset, train_images=tint_images(dataset.train_images, 32), test_images=tint_images(dataset.test_images, 32)
    )
    return BenchmarkCase("tinted Fashion-MNIST", dataset, 0.05, options)


def tint_images(images: Tensor, image_size: int) -> Tensor:
    """Resize grayscale images, and multiply each by a random RGB color."""
    colors = 0.4 + 0.6 * torch.rand(len(images), 3, 1, 1, generator=torch.Generator().manual_seed(0))
    return (interpolate(to_float_images(images), image_size, mode="bilinear") * colors.to(images.device)).clamp_(0, 1)
