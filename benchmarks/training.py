"""Training of the synthetic model, Lightning included, against ART's `PyTorchClassifier.fit`."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.cases import load_grayscale_case
from benchmarks.flops import count_forward_flops
from benchmarks.libraries import CLASS_COUNT, build_art_classifier, is_installed
from benchmarks.networks import build_plain_model, predict_labels
from benchmarks.options import Options
from benchmarks.table import Table
from benchmarks.trials import Implementation, run_benchmark
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng
from blackbox_audit.training.trainer import TensorDataModule, train_model

BATCH_SIZE, LEARNING_RATE = 64, 1e-4  # The paper's. The batch size is not tuned, because it changes the result.


def train_with_blackbox_audit(
    model: nn.Module, images: Tensor, labels: Tensor, epochs: int, precision: str
) -> nn.Module:
    model = copy.deepcopy(model)
    recipe = TrainingConfig(optimizer="adam", learning_rate=LEARNING_RATE, batch_size=BATCH_SIZE, epochs=epochs)
    train_model(
        StageContext(device=images.device, precision=precision), model, TensorDataModule(images, labels, recipe)
    )
    return model


def train_with_art(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    model = copy.deepcopy(model)
    classifier = build_art_classifier(model, images, torch.optim.Adam(model.parameters(), LEARNING_RATE))
    classifier.fit(images.numpy(force=True), labels.numpy(force=True), BATCH_SIZE, epochs)
    return model.eval()


def train_with_torch_loop(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(epochs):
        for batch_indices in torch.randperm(len(images), device=images.device).split(BATCH_SIZE):
            optimizer.zero_grad()
            cross_entropy(model(images[batch_indices]), labels[batch_indices]).backward()
            optimizer.step()
    return model.eval()


def run_section(options: Options) -> None:
    case, device = load_grayscale_case(options), options.device
    image_count = options.select_size(4096, quick_size=512, cuda_size=11_968)
    epochs = options.select_size(2, quick_size=1, cuda_size=10)
    images = to_float_images(case.dataset.train_images[:image_count]).to(device)
    labels = case.dataset.train_labels[:image_count].clone().to(device)
    test_images, test_labels = case.get_test_set(options.select_size(2000, quick_size=200))
    with fork_and_seed_rng(0, device):
        model = SyntheticCNN(case.dataset.image_shape, CLASS_COUNT).to(device).eval()
    plain_model = build_plain_model(model)

    def build_implementation(name: str, train_function: Callable[..., nn.Module]) -> Implementation:
        warm_up = partial(train_function, images[:BATCH_SIZE].clone(), labels[:BATCH_SIZE].clone(), 1)
        return Implementation(name, device, partial(train_function, images, labels, epochs), warm_up)

    def format_accuracy(trained_model: nn.Module) -> str:
        return f"{(predict_labels(trained_model, test_images) == test_labels).float().mean():.1%}"

    precision = "bfloat16" if options.bfloat16 else "float32"
    candidate = build_implementation("ours", partial(train_with_blackbox_audit, model, precision=precision))
    if is_installed("ART"):
        baseline = build_implementation("ART", partial(train_with_art, plain_model))
    else:
        baseline = build_implementation(
            "torch loop (ART is not installed)", partial(train_with_torch_loop, plain_model)
        )
    caption = f"{image_count:,} images of {case.name}, equal initial weights, batch {BATCH_SIZE}, epochs: {epochs}."
    table = Table("Training", caption, [baseline.name], ["accuracy"])
    # Both take the same optimizer steps, so the accuracies differ only through shuffling and dropout.
    fastest_baseline = run_benchmark(candidate, [baseline], options.repeat_count)
    flop_count = 3 * image_count * epochs * count_forward_flops(plain_model, images)
    table.add_row("Table A3", candidate, [baseline], fastest_baseline, [format_accuracy], flop_count)
