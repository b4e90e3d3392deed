"""Conversion of evaluations to the stored format: the rows of results.csv, run.json and the example arrays."""

import hashlib
import json
from typing import Any

import numpy as np
import pandas as pd

from blackbox_audit.config.loading import flatten_config
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.constants import NULL
from blackbox_audit.results.intervals import compute_paired_difference, compute_wilson_interval
from blackbox_audit.results.metrics import AttackResult, Evaluation
from blackbox_audit.results.robustness import build_robustness_records, compute_query_curve, count_images_per_class
from blackbox_audit.results.stored import Arrays, Run, get_examples_name

MISSING = float("nan")


def build_run_record(config: AuditConfig, evaluations: list[Evaluation], run_metadata: dict[str, Any]) -> Run:
    """`run_metadata` contains the entries of run.json that describe the data and the machine."""
    baseline = next((evaluation for evaluation in evaluations if evaluation.is_baseline), None)
    rows = []
    for evaluation in evaluations:
        compared_results = baseline.attack_results if baseline and baseline is not evaluation else []
        baseline_results = {result.attack.stage_name: result for result in compared_results}
        for result in evaluation.attack_results:
            baseline_result = baseline_results.get(result.attack.stage_name)
            rows.append(_build_result_row(config, evaluation, result, baseline_result, run_metadata))
    attacks = [result.attack for result in evaluations[0].attack_results]
    info = {
        "command": None,
        "sweep_command": None,
        "overrides": {},
        "config": config.model_dump(mode="json"),
        **run_metadata,
        "synthetic_model": evaluations[0].synthetic_model,
        "attacks": {attack.method: {"images": attack.images, **attack.arguments} for attack in attacks},
        "evaluations": [_build_evaluation_entry(config, evaluation, run_metadata) for evaluation in evaluations],
    }
    examples = {name: arrays for evaluation in evaluations for name, arrays in _collect_examples(evaluation).items()}
    return Run(pd.DataFrame(rows), info, examples)


def _build_result_row(
    config: AuditConfig,
    evaluation: Evaluation,
    result: AttackResult,
    baseline_result: AttackResult | None,
    run_metadata: dict[str, Any],
) -> dict[str, Any]:
    attack, arrays, success_mask = result.attack, result.arrays, result.success_mask
    image_count, success_count = len(success_mask), int(success_mask.sum())
    ci_low, ci_high = compute_wilson_interval(image_count - success_count, image_count)
    l2, linf = (distances[distances > 0] for distances in (result.distances["l2"], result.distances["linf"]))
    surrogate_query_count = evaluation.surrogate_query_count
    scored_arrays = [
        evaluation.clean,
        *(other_result.arrays for other_result in evaluation.attack_results),
        *evaluation.worst_cases.values(),
    ]
    scoring_counts = (len(batch["answers"]) + int(np.sum(batch.get("scoring_queries", 0))) for batch in scored_arrays)
    return {
        "dataset": config.dataset.name,
        "defense": evaluation.defense.name,
        "adversary": config.adversary.name,
        "data_fraction": config.adversary.data_fraction,
        "attack": attack.method,
        "targeted": attack.targeted,
        "eps": attack.arguments.get("eps", MISSING),
        "n": image_count,
        "successes": success_count,
        "nulls": int((arrays["answers"] == NULL).sum()),
        "defense_accuracy": 1 - success_count / image_count,
        "ci_low": ci_low,
        "ci_high": ci_high,
        **_compute_improvement_columns(result, baseline_result),
        "successes_within_bound": int(
            (success_mask & result.compute_within_eps_mask(config.norm, config.effective_eps)).sum()
        ),
        "median_l2": float(np.median(l2)) if len(l2) else MISSING,
        "mean_l2": float(l2.mean()) if len(l2) else MISSING,
        "median_linf": float(np.median(linf)) if len(linf) else MISSING,
        "no_start": int((~arrays["started"]).sum()) if "started" in arrays else MISSING,
        "test_images": len(evaluation.clean["labels"]),
        "clean_accuracy": evaluation.clean_accuracy,
        "null_rate": evaluation.rejection_rate,
        "agreement": MISSING if evaluation.fidelity is None else evaluation.fidelity,
        "queries": surrogate_query_count + sum(other_result.query_count for other_result in evaluation.attack_results),
        "scoring_queries": evaluation.probe_query_count + sum(scoring_counts),
        "copy_queries": surrogate_query_count,
        "attack_queries": result.query_count,
        "scale": config.scale.name,
        "protocol": config.protocol.name,
        "precision": run_metadata["precision"],
        "search": {True: "warm", False: "cold", None: ""}[attack.arguments.get("warm_start")],
        "seed": config.seed,
        "attack_seed": config.attack_seed,
        "settings_id": _compute_settings_id(config, evaluation, result, run_metadata),
        "norm": config.norm,
    }


def _compute_settings_id(
    config: AuditConfig, evaluation: Evaluation, result: AttackResult, run_metadata: dict[str, Any]
) -> str:
    hashed_values = [
        _collect_result_config(config, evaluation, run_metadata["precision"]),
        result.attack.model_dump(),
        config.effective_eps,
        config.seed,
        config.attack_seed,
        run_metadata["data"]["hash"],
        evaluation.defense.name,
        result.arrays["indices"].tolist(),
        result.arrays["answers"].tolist(),
    ]
    # The prefix prevents a spreadsheet from parsing the hash as a number.
    return "s" + hashlib.sha256(json.dumps(hashed_values, sort_keys=True).encode()).hexdigest()[:15]


def _compute_improvement_columns(result: AttackResult, baseline_result: AttackResult | None) -> dict[str, float]:
    columns = dict.fromkeys(("improvement", "paired_n", "paired_improvement", "paired_low", "paired_high"), MISSING)
    if baseline_result is None:
        return columns
    common_indices, defense_row_indices, baseline_row_indices = np.intersect1d(
        result.arrays["indices"][result.clean_correct_mask],
        baseline_result.arrays["indices"][baseline_result.clean_correct_mask],
        return_indices=True,
    )
    columns["improvement"] = float(baseline_result.success_mask.mean() - result.success_mask.mean())
    columns["paired_n"] = len(common_indices)
    if len(common_indices):
        defense_robust_mask = ~result.success_mask[result.clean_correct_mask][defense_row_indices]
        baseline_robust_mask = ~baseline_result.success_mask[baseline_result.clean_correct_mask][baseline_row_indices]
        columns["paired_improvement"], columns["paired_low"], columns["paired_high"] = compute_paired_difference(
            defense_robust_mask, baseline_robust_mask
        )
    return columns


def _collect_result_config(config: AuditConfig, evaluation: Evaluation, precision: str) -> dict[str, Any]:
    """Return the config values, other than the attack's and the seeds, that determine the results of `evaluation`."""
    sections = {"adversary", "scale", "max_queries"}
    if evaluation.defense.module != "custom":
        sections.add("classifier")
    # Omitting the defaults of these two keeps `settings_id` equal to that of a run stored in format 1.
    defaults = {"norm": "linf", "max_total_queries": None}
    sections |= {key for key, default in defaults.items() if getattr(config, key) != default}
    values = config.model_dump(mode="json", include=sections)
    values |= {"defense": evaluation.defense.specific_values, "dataset": {"split": config.dataset.split}}
    return flatten_config({**values, "protocol": config.protocol.name, "precision": precision})


def _build_evaluation_entry(
    config: AuditConfig, evaluation: Evaluation, run_metadata: dict[str, Any]
) -> dict[str, Any]:
    class_count, labels = len(run_metadata["data"]["class_names"]), evaluation.clean["labels"]
    has_fingerprint = evaluation.defense.module == "custom" and not evaluation.is_randomized
    fingerprint = hashlib.sha256(evaluation.clean["answers"].tobytes()).hexdigest()[:16]
    return {
        "defense": evaluation.defense.name,
        **evaluation.defense.model_dump(mode="json", include={"title", "paper", "mechanisms"}),
        "baseline": evaluation.is_baseline,
        "settings": _collect_result_config(config, evaluation, run_metadata["precision"]),
        "diagnostics": evaluation.diagnostics,
        "fingerprint": fingerprint if has_fingerprint else None,
        "is_randomized": evaluation.is_randomized,
        "is_stateful": evaluation.is_stateful,
        "skipped_attacks": evaluation.skipped_attacks,
        "clean_per_class": {
            "n": count_images_per_class(labels, class_count),
            "correct": count_images_per_class(labels[evaluation.clean_correct_mask], class_count),
        },
        "attacker_images": evaluation.attacker_image_count,
        "rounds": evaluation.rounds,
        "headlines": build_robustness_records(evaluation, class_count),
        "query_curves": [
            compute_query_curve(result) for result in evaluation.attack_results if "queries" in result.arrays
        ],
    }


def _collect_examples(evaluation: Evaluation) -> dict[str, Arrays]:
    name, sort_order = evaluation.defense.name, evaluation.clean["indices"].argsort()
    examples = {get_examples_name(name, "clean"): {key: array[sort_order] for key, array in evaluation.clean.items()}}
    for result in evaluation.attack_results:
        examples[get_examples_name(name, result.attack.method, result.attack.targeted)] = result.arrays
    for threat_model, arrays in evaluation.worst_cases.items():
        stored_arrays = {key: array for key, array in arrays.items() if key != "adversarial"}
        examples[get_examples_name(name, f"headline-{threat_model}")] = stored_arrays
    return examples
