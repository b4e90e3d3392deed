"""Per-image attack success, and the worst case under each threat model. A rejection is never an attack success."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from blackbox_audit.attacks.registry import INCLUDED_THREAT_MODELS, THREAT_MODELS
from blackbox_audit.config.plan import PlannedAttack
from blackbox_audit.config.schema import DefenseConfig
from blackbox_audit.constants import NULL

EPS_TOLERANCE = 1e-6  # float32 rounding
_RELATIVE_TOLERANCES = {"linf": 0.0, "l2": 1e-4}  # The error of a float32 sum grows with the number of pixels.


def compute_max_distance(norm: str, eps: float) -> float:
    """Return the largest distance that counts as within `eps`."""
    return eps * (1 + _RELATIVE_TOLERANCES[norm]) + EPS_TOLERANCE


def compute_attack_success(
    predictions: np.ndarray, labels: np.ndarray, targets: np.ndarray | None = None
) -> np.ndarray:
    return (predictions != labels) & (predictions != NULL) if targets is None else predictions == targets


@dataclass(eq=False)
class AttackResult:
    """The result of one attack on one defense."""

    attack: PlannedAttack
    arrays: dict[str, np.ndarray]  # as stored in examples/; "answers" contains the predicted labels
    clean_correct_mask: np.ndarray

    @property
    def success_mask(self) -> np.ndarray:
        return compute_attack_success(self.arrays["answers"], self.arrays["labels"], self.arrays.get("targets"))

    @property
    def query_count(self) -> int:
        return int(self.arrays["queries"].sum()) if "queries" in self.arrays else 0

    @cached_property
    def distances(self) -> dict[str, np.ndarray]:
        """The size of each perturbation, by norm name."""
        perturbations = (self.arrays["adversarial"] - self.arrays["clean"]).reshape(len(self.arrays["clean"]), -1)
        return {
            "l2": np.linalg.norm(perturbations, axis=1).astype(float),
            "linf": np.abs(perturbations).max(1).astype(float),
        }

    def compute_within_eps_mask(self, norm: str, eps: float) -> np.ndarray:
        return self.distances[norm] <= compute_max_distance(norm, eps)


@dataclass(eq=False)
class Evaluation:
    """All measurements of one defense."""

    defense: DefenseConfig
    is_baseline: bool
    norm: str
    eps: float
    clean: dict[str, np.ndarray] = field(default_factory=dict)  # "indices", "labels" and "answers" of the test set
    diagnostics: dict[str, float] = field(default_factory=dict)
    is_randomized: bool | None = None  # None if the defense was not probed, like `is_stateful`
    is_stateful: bool | None = None
    probe_query_count: int = 0
    skipped_attacks: dict[str, str] = field(default_factory=dict)  # the reason, by attack name
    attack_results: list[AttackResult] = field(default_factory=list)
    worst_cases: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by threat model
    # The remaining fields keep their defaults if no attack uses surrogates.
    fidelity: float | None = None
    attacker_image_count: int = 0
    rounds: list[dict[str, int]] = field(default_factory=list)
    synthetic_model: list[dict[str, Any]] = field(default_factory=list)

    @property
    def clean_correct_mask(self) -> np.ndarray:
        return self.clean["answers"] == self.clean["labels"]

    @property
    def clean_accuracy(self) -> float:
        return float(self.clean_correct_mask.mean())

    @property
    def surrogate_query_count(self) -> int:
        return sum(round_record["queries"] for round_record in self.rounds)

    @property
    def rejection_rate(self) -> float:
        return float((self.clean["answers"] == NULL).mean())


def group_by_threat_model(results: list[AttackResult], eps: float) -> dict[str, list[AttackResult]]:
    """Return the untargeted results that each threat model counts. One that adds only controls is omitted.

    An attack with a larger budget than `eps` has no example that could count, and so is no evidence.
    """
    counted_results = [
        result
        for result in results
        if not result.attack.targeted and result.attack.arguments.get("eps", eps) <= eps + EPS_TOLERANCE
    ]
    direct_results = {
        name: [result for result in counted_results if result.attack.spec.threat_model == name]
        for name in THREAT_MODELS
    }
    return {
        name: [
            result
            for included_name in (name, *INCLUDED_THREAT_MODELS.get(name, ()))
            for result in direct_results[included_name]
        ]
        for name in THREAT_MODELS
        if any(not result.attack.spec.is_control for result in direct_results[name])
    }


def select_worst_cases(evaluation: Evaluation) -> dict[str, dict[str, np.ndarray]]:
    """Return `select_worst_case_examples` for each threat model that covers an image."""
    norm, eps, prefer_nearest = evaluation.norm, evaluation.eps, evaluation.is_randomized is False
    worst_cases = {
        name: select_worst_case_examples(results, norm, eps, prefer_nearest)
        for name, results in group_by_threat_model(evaluation.attack_results, eps).items()
    }
    return {name: arrays for name, arrays in worst_cases.items() if len(arrays["indices"])}


def select_partial_evaluations(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Return the evaluations of a failed run that have finished an attack, with worst cases that need no new query."""
    return [
        replace(evaluation, worst_cases=select_worst_cases(evaluation) | evaluation.worst_cases)
        for evaluation in evaluations
        if any(not result.attack.spec.is_control for result in evaluation.attack_results)
    ]


def select_worst_case_examples(
    results: list[AttackResult], norm: str, eps: float, prefer_nearest: bool = False
) -> dict[str, np.ndarray]:
    """Select one example within `eps` for each attacked image that is classified correctly when clean.

    A successful example is preferred, and with `prefer_nearest` the nearest of those. Other ties go to the attack with
    the highest success rate, whose example is the most likely to succeed again on a randomized defense.
    """
    non_controls = [result for result in results if not result.attack.spec.is_control]
    # An image that only an unbounded attack covers would otherwise count as robust to the bounded attacks too.
    covering_results = [result for result in non_controls if result.attack.spec.is_bounded] or non_controls
    attacked_indices = {
        int(index) for result in covering_results for index in result.arrays["indices"][result.clean_correct_mask]
    }
    best_by_index: dict[int, tuple[tuple[bool, float, float], AttackResult, int]] = {}
    for result in results:
        within_eps_mask, success_mask = result.compute_within_eps_mask(norm, eps), result.success_mask
        success_rate = float((success_mask & within_eps_mask).mean())
        preferred_distances = result.distances[norm] * (success_mask & prefer_nearest)
        for example_index in np.flatnonzero(within_eps_mask):
            index = int(result.arrays["indices"][example_index])
            sort_key = bool(success_mask[example_index]), -float(preferred_distances[example_index]), success_rate
            if index in attacked_indices and (index not in best_by_index or sort_key > best_by_index[index][0]):
                best_by_index[index] = sort_key, result, int(example_index)
    selected_examples = [best_by_index[index][1:] for index in sorted(best_by_index)]
    arrays = {
        name: np.array([result.arrays[name][example_index] for result, example_index in selected_examples])
        for name in ("indices", "labels", "adversarial", "answers")
    }
    return arrays | {
        "distances": np.array([result.distances[norm][example_index] for result, example_index in selected_examples]),
        "attacks": np.array([result.attack.method for result, _ in selected_examples]),
    }
