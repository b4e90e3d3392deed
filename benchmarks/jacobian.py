"""Jacobian augmentation against the conventional method, which takes one backward pass per class."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.cases import load_grayscale_case
from benchmarks.flops import count_forward_flops
from benchmarks.libraries import CLASS_COUNT, build_art_classifier, is_installed
from benchmarks.networks import build_plain_model
from benchmarks.options import Options
from benchmarks.table import Table
from benchmarks.trials import Implementation, find_best_batch_size, run_benchmark
from blackbox_audit.adversaries.jacobian import augment_with_jacobian

STEP_SIZE = 0.1

GradientFunction = Callable[[nn.Module, Tensor, Tensor], Tensor]


def augment_with_blackbox_audit(model: nn.Module, images: Tensor, labels: Tensor, bfloat16: bool) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
        return augment_with_jacobian(model, images, labels, STEP_SIZE, clip=True)


def compute_gradients_with_autograd(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    images = images.clone().requires_grad_()
    logits = model(images)
    jacobian = [
        torch.autograd.grad(logits[:, label].sum(), images, retain_graph=True)[0] for label in range(CLASS_COUNT)
    ]
    return torch.stack(jacobian)[labels, torch.arange(len(images), device=images.device)]


def compute_gradients_with_art(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    gradients = build_art_classifier(model, images).class_gradient(images.numpy(force=True), labels.numpy(force=True))
    return torch.from_numpy(gradients[:, 0]).to(images.device)


def augment_with_baseline(
    compute_gradients: GradientFunction, model: nn.Module, images: Tensor, labels: Tensor, batch_size: int
) -> Tensor:
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    gradients = torch.cat([compute_gradients(model, *batch) for batch in batches])
    return (images + STEP_SIZE * gradients.sign()).clamp(0, 1)


def run_section(options: Options) -> None:
    case, device = load_grayscale_case(options), options.device
    model = case.load_synthetic_model()
    plain_model = build_plain_model(model)
    images, labels = case.get_test_set(options.select_size(1000, quick_size=48, cuda_size=8192))
    warm_up_count = options.select_size(128, quick_size=8, cuda_size=8192)
    warm_up_batch = case.get_test_set(warm_up_count)

    def build_baseline(name: str, compute_gradients: GradientFunction) -> Implementation:
        augment = partial(augment_with_baseline, compute_gradients, plain_model)
        batch_size = find_best_batch_size(partial(augment, *warm_up_batch), warm_up_count, device)
        run, warm_up = partial(augment, images, labels, batch_size), partial(augment, *warm_up_batch, batch_size)
        return Implementation(name, device, run, warm_up, batch_size)

    augment = partial(augment_with_blackbox_audit, model, bfloat16=options.bfloat16)
    candidate = Implementation("ours", device, partial(augment, images, labels), partial(augment, *warm_up_batch))
    baselines = [build_baseline("autograd by class", compute_gradients_with_autograd)]
    if is_installed("ART"):
        baselines.append(build_baseline("ART", compute_gradients_with_art))
    caption = f"{len(images):,} images of {case.name}."
    table = Table("Jacobian augmentation", caption, [baseline.name for baseline in baselines], ["equal pixels"])
    fastest_baseline = run_benchmark(candidate, baselines, options.repeat_count)  # Both baselines are exact.

    def format_equal_fraction(augmented_images: Tensor) -> str:
        return f"{((augmented_images - fastest_baseline.result).abs() < 1e-6).float().mean():.2%}"

    flop_count = 2 * len(images) * count_forward_flops(plain_model, images)
    table.add_row("Table A3", candidate, baselines, fastest_baseline, [format_equal_fraction], flop_count)
