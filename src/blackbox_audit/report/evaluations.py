"""The evaluation of each defense in a stored run, with the config that determined its results."""

import math
from dataclasses import dataclass
from typing import Any

from blackbox_audit.report.names import HARD_LABEL_THREAT_MODELS, NOISE_CONTROL, AttackKey
from blackbox_audit.report.text import join_distinct, serialize_value
from blackbox_audit.results.intervals import compute_wilson_interval
from blackbox_audit.results.stored import Run

Record = dict[str, Any]

CONDITION_KEYS = ("dataset", "scale", "protocol", "precision", "norm")
ADVERSARY_KEYS = ("adversary", "data_fraction")
LABEL_KEYS = (*CONDITION_KEYS, "defense", *ADVERSARY_KEYS)


@dataclass(eq=False)
class StoredEvaluation:
    run: Run
    info: Record  # its entry in run.json
    rows: dict[AttackKey, Record]  # its rows of results.csv, with None in the empty cells
    robustness_records: list[Record]  # those of `info`, with derived fields
    labels: dict[str, str]  # the values of LABEL_KEYS
    config: dict[str, str]
    optional_config: dict[str, str]  # of its attacks and its baseline, which an equivalent run may lack
    baseline: "StoredEvaluation | None" = None

    @property
    def totals(self) -> Record:
        """Every row repeats the columns that describe the whole evaluation."""
        return next(iter(self.rows.values()))

    @property
    def seeds(self) -> tuple[int, int]:
        return self.totals["seed"], self.totals["attack_seed"]

    @property
    def run_error(self) -> str | None:
        return self.run.info["error"]


def load_evaluations(run: Run) -> list[StoredEvaluation]:
    rows = run.table.astype(object).where(run.table.notna(), None).to_dict("records")
    for row in rows:
        correct_count = round(row["clean_accuracy"] * row["test_images"])
        row["clean_low"], row["clean_high"] = compute_wilson_interval(correct_count, row["test_images"])
    evaluations = [
        _build_evaluation(run, info, defense_rows)
        for info in run.info["evaluations"]
        if (defense_rows := [row for row in rows if row["defense"] == info["defense"]])
    ]
    baseline = next((evaluation for evaluation in evaluations if evaluation.info["baseline"]), None)
    for evaluation in evaluations:
        if baseline and evaluation is not baseline:
            evaluation.baseline = baseline
            evaluation.optional_config["baseline"] = baseline.labels["defense"]
            for key, value in baseline.config.items():
                if key.startswith("defense."):
                    evaluation.optional_config[key.replace("defense", "baseline", 1)] = value
    return evaluations


def _build_evaluation(run: Run, info: Record, rows: list[Record]) -> StoredEvaluation:
    labels = {key: "" if rows[0][key] is None else serialize_value(rows[0][key]) for key in LABEL_KEYS}
    records_at_run_eps = [*info["headlines"], *(row for row in rows if row["attack"] == NOISE_CONTROL)]
    config = info["settings"] | {"data.hash": run.info["data"]["hash"]}
    config["eps"] = next((record["eps"] for record in records_at_run_eps), None)
    optional_config = {key: value for key, value in run.info["overrides"].items() if key.startswith("attack.")}
    if search := join_distinct(row["search"] for row in rows if row["search"]):
        optional_config["search"] = search
    for attack, arguments in run.info["attacks"].items():
        optional_config |= {f"{attack}.{key}": value for key, value in arguments.items()}
    return StoredEvaluation(
        run,
        info,
        {AttackKey(row["attack"], bool(row["targeted"])): row for row in rows},
        [
            _extend_robustness_record(robustness_record, info, rows) | {"run_error": run.info["error"]}
            for robustness_record in info["headlines"]
        ],
        labels,
        {key: serialize_value(value) for key, value in config.items() if key not in labels},
        {key: serialize_value(value) for key, value in optional_config.items()},
    )


def _extend_robustness_record(robustness_record: Record, info: Record, rows: list[Record]) -> Record:
    """Add the interval of the robust accuracy, the per-class rates and, for format 1, the query count."""
    totals = rows[0]
    clean_accuracy = totals["clean_accuracy"]
    conditional_accuracy, robust_accuracy = robustness_record["accuracy"], robustness_record["overall"]
    # The robust accuracy is a product of two rates, whose errors add in quadrature.
    lower_error, upper_error = (
        math.hypot(
            clean_accuracy * (robustness_record[f"ci_{limit_name}"] - conditional_accuracy),
            conditional_accuracy * (totals[f"clean_{limit_name}"] - clean_accuracy),
        )
        for limit_name in ("low", "high")
    )
    query_count = robustness_record["queries"]
    if query_count is None and robustness_record["threat"] in HARD_LABEL_THREAT_MODELS:
        attack_rows = [row for row in rows if row["attack"] in robustness_record["attacks"] and not row["targeted"]]
        query_count = totals["copy_queries"] + sum(row["attack_queries"] for row in attack_rows)
    return robustness_record | {
        "clean_accuracy": clean_accuracy,
        "robust_accuracy": robust_accuracy,
        "robust_low": max(robust_accuracy - lower_error, 0.0),
        "robust_high": min(robust_accuracy + upper_error, 1.0),
        "queries": query_count,
        "eps_curve": robustness_record.get("eps_curve"),
        "classes": _compute_class_records(robustness_record, info["clean_per_class"]),
    }


def _compute_class_records(robustness_record: Record, clean_counts: Record | None) -> dict[int, Record]:
    """Return the rates of each class that has test images. A class that was not attacked has no robust accuracy."""
    if not (clean_counts and robustness_record["per_class"]):
        return {}
    class_counts = zip(
        clean_counts["n"],
        clean_counts["correct"],
        robustness_record["per_class"]["n"],
        robustness_record["per_class"]["survived"],
        strict=True,
    )
    records = {}
    for class_index, (test_count, correct_count, attacked_count, robust_count) in enumerate(class_counts):
        if test_count:
            recall = correct_count / test_count
            robust_accuracy = recall * robust_count / attacked_count if attacked_count else None
            records[class_index] = {
                "test_images": test_count,
                "attacked_images": attacked_count,
                "recall": recall,
                "robust_recall": robust_accuracy if correct_count else 0.0,
            }
    return records
