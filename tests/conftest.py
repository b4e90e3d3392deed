import os
import signal
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.functional import interpolate

from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.cli.main import main
from blackbox_audit.config.loading import compose_config, parse_audit_config
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.sample import load_sample
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import load_defense_specs, parse_defense_config, validate_dataset


def pytest_configure():
    # xdist workers run in parallel, and torch's thread pool is very slow on oversubscribed cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # uv installs no bytecode, so with this variable set each subprocess would compile torch and Lightning again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Subprocesses import this checkout, whether or not the package is installed.
    source_directory = str(Path(__file__).parents[1] / "src")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source_directory, os.environ.get("PYTHONPATH")]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("Requires a CUDA device.")


@cache
def _load_small_dataset(family):
    sample = load_sample()

    def convert_images(grayscale_images):
        if family == "fmnist":
            return grayscale_images
        resized_images = interpolate(grayscale_images.float(), (32, 32), mode="bilinear")
        return torch.cat([resized_images, resized_images.flip(3) * 0.6, 255 - resized_images], 1).to(torch.uint8)

    return Dataset(
        convert_images(sample.train_images[:768]),
        sample.train_labels[:768],
        convert_images(sample.test_images[:100]),
        sample.test_labels[:100],
        sample.class_names,
    )


@pytest.fixture(scope="session")
def load_small_dataset():
    """Return a loader: "fmnist" has 28x28 grayscale images, and "cifar10" has them converted to 32x32 RGB."""
    return _load_small_dataset


@pytest.fixture(scope="session")
def build_config():
    """build_config(defense="odds", scale="paper", overrides={"eps": 0.1}). `scale` defaults to "smoke"."""

    def build_audit_config(overrides=None, **choices):
        return parse_audit_config(
            compose_config({"scale": "smoke", "adversary": "adaptive", **choices}, overrides or {})
        )

    return build_audit_config


@pytest.fixture(scope="session")
def build_defense(build_config, tmp_path_factory):
    """Return a function that trains a defense at smoke scale on a small dataset, with a session-wide cache."""
    cache_directory = tmp_path_factory.mktemp("defenses")

    def build_cached_defense(name, family="fmnist", overrides=None, dataset=None, precision="float32"):
        config = build_config(overrides, defense=name, dataset=family)
        dataset = dataset or _load_small_dataset(family)
        validate_dataset(load_defense_specs(config)[0], dataset)
        module = import_module(f"blackbox_audit.defenses.{config.defense.module}")
        build_context = DefenseBuildContext(
            StageRunner(StageContext(precision=precision), cache_directory), dataset, config.classifier
        )
        return module.build_defense(parse_defense_config(config.defense), build_context).eval()

    return build_cached_defense


@pytest.fixture(scope="session")
def run_cli(tmp_path_factory):
    """Run blackbox-audit in this process. The defaults are scale=smoke, logger=none and a session-wide cache.

    Return the output directory. A failure raises SystemExit with the error message.
    """
    cache_directory = tmp_path_factory.mktemp("cache")

    def run_main(*arguments, output_directory=None):
        output_directory = output_directory or tmp_path_factory.mktemp("run") / "out"
        defaults = {"scale": "smoke", "logger": "none", "cache_dir": cache_directory}
        defaults |= {"hydra.run.dir": output_directory, "hydra.sweep.dir": output_directory}
        overridden_keys = {argument.partition("=")[0] for argument in arguments}
        default_overrides = [f"{key}={value}" for key, value in defaults.items() if key not in overridden_keys]
        previous_sigterm_handler = signal.getsignal(signal.SIGTERM)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(sys, "argv", ["blackbox-audit", *arguments, *default_overrides])
            try:
                main()
            finally:
                signal.signal(signal.SIGTERM, previous_sigterm_handler)
        return output_directory

    return run_main


@pytest.fixture(scope="session")
def predict_nearest_centroid():
    """A deterministic nearest-centroid classifier for 28x28 grayscale images, used as a low-cost defense."""
    dataset = _load_small_dataset("fmnist")
    centroids = torch.stack(
        [dataset.train_images[dataset.train_labels == label].float().mean(0) / 255 for label in range(10)]
    )
    return lambda images: torch.cdist(images.flatten(1), centroids.flatten(1)).argmin(1)
