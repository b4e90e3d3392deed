"""The entries of run.json that summarize an evaluation: robust accuracy by threat model, and success by queries."""

from typing import Any

import numpy as np

from blackbox_audit.results.intervals import compute_wilson_interval
from blackbox_audit.results.metrics import AttackResult, Evaluation, compute_attack_success, group_by_threat_model

_QUERY_CURVE_POINT_COUNT = 25
_EPS_CURVE_POINT_COUNT = 33
_DISTANCE_TOLERANCE = 1e-4  # relative


def build_robustness_records(evaluation: Evaluation, class_count: int) -> list[dict[str, Any]]:
    results_by_threat_model = group_by_threat_model(evaluation.attack_results, evaluation.eps)
    return [
        _build_robustness_record(evaluation, name, results_by_threat_model[name], class_count)
        for name in evaluation.worst_cases
    ]


def compute_query_curve(result: AttackResult) -> dict[str, Any]:
    """Return the attack success rate at geometrically spaced per-image query budgets."""
    max_budget = result.attack.arguments["queries"]
    budgets = np.unique(np.geomspace(1, max_budget, _QUERY_CURVE_POINT_COUNT).round().astype(int))
    required_queries = result.arrays.get("found_at", result.arrays["queries"]).clip(max=max_budget)
    success_rates = (result.success_mask & (required_queries <= budgets[:, None])).mean(1)
    return {
        "attack": result.attack.method,
        "targeted": result.attack.targeted,
        "queries": budgets.tolist(),
        "success": success_rates.tolist(),
    }


def compute_eps_curve(success_distances: np.ndarray, image_count: int, eps: float) -> dict[str, list[float]]:
    """Return conditional robust accuracy from 0 to `eps`. An example counts at every budget that contains it."""
    budgets = np.linspace(0, eps, _EPS_CURVE_POINT_COUNT)
    success_counts = (success_distances.clip(max=eps) <= budgets[:, None] * (1 + _DISTANCE_TOLERANCE)).sum(1)
    return {"eps": budgets.tolist(), "accuracy": ((image_count - success_counts) / image_count).tolist()}


def count_images_per_class(labels: np.ndarray, class_count: int) -> list[int]:
    return np.bincount(labels, minlength=class_count).tolist()


def _build_robustness_record(
    evaluation: Evaluation, threat_model: str, results: list[AttackResult], class_count: int
) -> dict[str, Any]:
    worst_case = evaluation.worst_cases[threat_model]
    labels, specs = worst_case["labels"], [result.attack.spec for result in results]
    is_success = compute_attack_success(worst_case["answers"], labels)
    image_count, robust_count = len(labels), int((~is_success).sum())
    ci_low, ci_high = compute_wilson_interval(robust_count, image_count)
    surrogate_query_count = evaluation.surrogate_query_count if any(spec.uses_surrogates for spec in specs) else 0
    robustness_record = {
        "threat": threat_model,
        "attacks": [spec.name for spec in specs],
        "norm": evaluation.norm,
        "eps": evaluation.eps,
        "n": image_count,
        "survived": robust_count,
        "accuracy": robust_count / image_count,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "overall": robust_count / image_count * evaluation.clean_accuracy,
        "queries": surrogate_query_count + sum(result.query_count for result in results),
        "per_class": {
            "n": count_images_per_class(labels, class_count),
            "survived": count_images_per_class(labels[~is_success], class_count),
        },
    }
    # Only the multi-budget attack runs at smaller budgets. Without it, the curve would be flat up to eps.
    if any(spec.uses_selector for spec in specs):
        robustness_record["eps_curve"] = compute_eps_curve(
            worst_case["distances"][is_success], image_count, evaluation.eps
        )
    return robustness_record
