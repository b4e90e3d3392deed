"""One row of an attack table: our attack and the baselines on the same weights, images and config."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from benchmarks.flops import count_forward_flops
from benchmarks.libraries import BASELINE_RUNNERS, BETA, AttackConfig, run_blackbox_audit
from benchmarks.networks import build_plain_model, predict_labels
from benchmarks.options import Options
from benchmarks.table import Table
from benchmarks.trials import BATCH_SIZES, Implementation, find_best_batch_size, run_benchmark

METRIC_NAMES = "success", "median distance", "mean distance"

_best_batch_sizes: dict[tuple, int] = {}


class PassCounter(nn.Module):
    """Counts one pass per image, or two if the input gradient follows."""

    # A class attribute, because an attack may call a copy of the module.
    pass_counts: ClassVar[list[int]] = []

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        self.pass_counts.append(len(images) * (1 + images.requires_grad))
        return self.model(images)


@dataclass(frozen=True)
class AttackBenchmark:
    attack: AttackConfig
    model: nn.Module
    images: Tensor
    labels: Tensor
    options: Options

    @cached_property
    def plain_model(self) -> nn.Module:
        return build_plain_model(self.model)

    def add_table_row(
        self, table: Table, case_name: str, supported_baselines: Iterable[str] | None = None
    ) -> Implementation:
        """Measure the row, and return our implementation. The baselines run in the order of `supported_baselines`."""
        names = [name for name in supported_baselines or self.options.baselines if name in self.options.baselines]
        candidate, baselines = self.build_candidate(), [self._build_baseline(name) for name in names]
        fastest_baseline = run_benchmark(candidate, baselines, self.options.repeat_count, self._has_equal_quality)
        metric_formatters = [
            lambda adversarial_images: f"{self.compute_success_mask(adversarial_images).float().mean():.1%}",
            lambda adversarial_images: f"{self._compute_distances(adversarial_images).quantile(0.5):.3f}",
            lambda adversarial_images: f"{self._compute_distances(adversarial_images).mean():.3f}",
        ]
        flop_count = self._count_passes() * count_forward_flops(self.plain_model, self.images)
        table.add_row(case_name, candidate, baselines, fastest_baseline, metric_formatters, flop_count)
        return candidate

    def build_candidate(self, **attack_options: bool) -> Implementation:
        run = partial(run_blackbox_audit, model=self.model, bfloat16=self.options.bfloat16, **attack_options)
        return self._build_implementation("ours", run, None)

    def compute_success_mask(self, adversarial_images: Tensor, model: nn.Module | None = None) -> Tensor:
        return (predict_labels(model or self.plain_model, adversarial_images) == self.labels) == self.attack.targeted

    def _build_baseline(self, name: str) -> Implementation:
        """A baseline at the batch size at which its gradient step on this model is fastest."""
        device = self.options.device
        image_count = min(len(self.images), self.options.select_size(max(BATCH_SIZES[device.type]), quick_size=8))
        run, key = BASELINE_RUNNERS[name], (name, repr(self.plain_model), self.images.shape[1:], image_count)
        if key not in _best_batch_sizes:
            images, labels = self.images[:image_count].clone(), self.labels[:image_count].clone()
            run_step = partial(run, AttackConfig("ifgsm", 1, 0.1), self.plain_model, images, labels)
            _best_batch_sizes[key] = find_best_batch_size(run_step, image_count, device)
        batch_size = _best_batch_sizes[key]
        return self._build_implementation(name, partial(run, model=self.plain_model, batch_size=batch_size), batch_size)

    def _build_implementation(self, name: str, run: Callable, batch_size: int | None) -> Implementation:
        # torchattacks' EAD requires at least ten iterations.
        warm_up_attack = replace(self.attack, search_steps=1, steps=10 if self.attack.is_minimum_norm else 1)
        if self.images.is_cuda:  # cuDNN selects and loads kernels for each new shape.
            warm_up_count = len(self.images)
        else:
            warm_up_count = 2 if self.attack.is_minimum_norm else batch_size or 64
        images, labels = self.images[:warm_up_count].clone(), self.labels[:warm_up_count].clone()
        return Implementation(
            name,
            self.options.device,
            partial(run, self.attack, images=self.images, labels=self.labels),
            partial(run, warm_up_attack, images=images, labels=labels),
            batch_size,
        )

    def _count_passes(self) -> int:
        """Our forward and backward passes over single images. A search stops early, so it is rerun with a counter."""
        if not self.attack.is_minimum_norm:
            return 2 * len(self.images) * (1 if self.attack.name == "fgsm" else self.attack.steps)
        PassCounter.pass_counts.clear()
        run_blackbox_audit(self.attack, PassCounter(self.model), self.images, self.labels, self.options.bfloat16)
        return sum(PassCounter.pass_counts)

    def _compute_distances(self, adversarial_images: Tensor) -> Tensor:
        """The distance in the attack's norm: over the successes for a minimum-norm attack, else over all images."""
        perturbations = (adversarial_images - self.images).flatten(1)
        if not self.attack.is_minimum_norm:
            return perturbations.abs().amax(1)
        l2_norms, success_mask = perturbations.norm(dim=1), self.compute_success_mask(adversarial_images)
        distances = {"cw": l2_norms, "ead": l2_norms**2 + BETA * perturbations.abs().sum(1)}[self.attack.name]
        return distances[success_mask] if success_mask.any() else torch.tensor([torch.nan])

    def _has_equal_quality(self, baseline_examples: Tensor, candidate_examples: Tensor) -> bool:
        """Whether the baseline's success rate is at most one point lower and its median distance at most 10% higher."""
        baseline_mask, candidate_mask = map(self.compute_success_mask, (baseline_examples, candidate_examples))
        tolerance = 0.01 * len(self.images)
        if self.attack.name == "pgd":  # The random starts differ: add two standard errors of the paired difference.
            tolerance += 2 * math.sqrt((baseline_mask != candidate_mask).sum())
        baseline_median, candidate_median = (
            self._compute_distances(examples).quantile(0.5).item()
            for examples in (baseline_examples, candidate_examples)
        )
        success_count_difference = int(candidate_mask.sum() - baseline_mask.sum())
        return success_count_difference <= tolerance and not baseline_median > 1.1 * candidate_median
