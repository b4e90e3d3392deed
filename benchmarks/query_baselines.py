"""The hard-label baselines of the query benchmark, each stopped at its first adversarial example within eps."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.attacks.query.rays import run_rays_attack
from blackbox_audit.attacks.targets import is_attack_success
from blackbox_audit.results.metrics import compute_max_distance


@dataclass(frozen=True)
class AttackTask:
    predict_labels: Callable[[Tensor], Tensor]
    images: Tensor  # classified correctly
    labels: Tensor
    attacker_images: Tensor
    num_classes: int
    norm: str
    eps: float

    def is_within_eps(self, perturbations: Tensor) -> Tensor:
        return get_norm(self.norm).compute_distance(perturbations) <= compute_max_distance(self.norm, self.eps)


@dataclass(frozen=True)
class QueryCounts:
    """Per image: whether the attack succeeded, and the query count at the first success or at the query cap."""

    is_success: np.ndarray
    queries_per_image: np.ndarray

    def select_first_images(self, image_count: int) -> "QueryCounts":
        return QueryCounts(self.is_success[:image_count], self.queries_per_image[:image_count])

    def compute_success_rate(self, query_cap: float) -> float:
        return float((self.is_success & (self.queries_per_image <= query_cap)).mean())

    def compute_mean_queries(self, query_cap: float) -> float:
        return float(self.queries_per_image.clip(max=query_cap).mean())

    def find_required_cap(self, success_count: int) -> float | None:
        """Return the smallest per-image cap that gives `success_count` successes, or None if none does."""
        query_caps = [0, *np.sort(self.queries_per_image[self.is_success])]
        return float(query_caps[success_count]) if success_count < len(query_caps) else None


def run_rays(task: AttackTask, image_count: int, query_cap: int) -> QueryCounts:
    """Run RayS with early stopping. Scoring its final example, projected to `task.eps`, is not counted as a query."""
    images, labels = task.images[:image_count], task.labels[:image_count]
    result = run_rays_attack(task.predict_labels, images, labels, task.eps, query_cap)
    is_misclassified = is_attack_success(task.predict_labels(result.adversarial), labels, targeted=False)
    is_success = is_misclassified & task.is_within_eps(result.adversarial - images)
    return QueryCounts(is_success.numpy(), result.queries.numpy())


def run_hop_skip_jump(task: AttackTask, image_count: int, query_cap: int) -> QueryCounts:
    """Run ART's attack with its defaults, except that only `query_cap` limits the iterations."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    monitors = []
    for image, label in zip(task.images[:image_count, None], task.labels[:image_count], strict=True):
        monitors.append(monitor := _QueryMonitor(task, image, label, query_cap))
        classifier = BlackBoxClassifier(monitor, tuple(image.shape[1:]), task.num_classes, clip_values=(0, 1))
        norm = {"linf": np.inf, "l2": 2}[task.norm]
        attack = HopSkipJump(classifier, batch_size=256, norm=norm, max_iter=query_cap, verbose=False)
        with suppress(_StopAttack):
            for attempt in count():
                # ART returns early if no uniform noise image is misclassified. Retry from `task.attacker_images`.
                initial_image = (
                    task.attacker_images[None, attempt % len(task.attacker_images)].numpy() if attempt else None
                )
                attack.generate(image.numpy(), np.eye(task.num_classes)[[int(label)]], x_adv_init=initial_image)
    return QueryCounts(
        np.array([monitor.is_success for monitor in monitors]), np.array([monitor.query_count for monitor in monitors])
    )


class _StopAttack(Exception):
    """The image has an adversarial example within eps, or has reached its query cap."""


@dataclass
class _QueryMonitor:
    """A classifier for ART that counts the queries for one image."""

    task: AttackTask
    image: Tensor
    label: Tensor
    query_cap: int
    query_count: int = 0
    is_success: bool = False

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        queries = torch.tensor(batch[: self.query_cap - self.query_count], dtype=torch.float32)
        predictions = self.task.predict_labels(queries)
        is_misclassified = is_attack_success(predictions, self.label, targeted=False)
        (success_indices,) = torch.where(is_misclassified & self.task.is_within_eps(queries - self.image))
        self.is_success = len(success_indices) > 0
        self.query_count += int(success_indices[0]) + 1 if self.is_success else len(queries)
        if self.is_success or self.query_count == self.query_cap:
            raise _StopAttack
        # ART has no rejection label, so a rejection is mapped to the true label, which also denotes a failed query.
        return np.eye(self.task.num_classes)[predictions.where(is_misclassified, self.label).numpy()]
