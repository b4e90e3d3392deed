"""Synthetic runs in the stored format of docs/format.md."""

import hashlib
import zlib

import numpy as np
import pandas as pd

from blackbox_audit.report.write import write_report
from blackbox_audit.results.intervals import compute_paired_difference, compute_wilson_interval
from blackbox_audit.results.migration import migrate_info, migrate_table
from blackbox_audit.results.stored import Run, get_examples_name

PAPER_ATTACKS = ("fgsm", "ifgsm", "pgd", "mim", "cw", "ead")
UNBOUNDED_ATTACKS = ("cw", "ead")
REFERENCE_ATTACKS = ("gray_box", "white_box")
QUERY_BUDGETS = {"guided": 100, "rays": 1000}
SUCCESS_RATES = {"fgsm": 0.5, "ifgsm": 0.6, "pgd": 0.65, "mim": 0.75, "cw": 0.1, "ead": 0.12, "none": 0, "noise": 0.03}
SUCCESS_RATES |= {"transfer": 0.9, "guided": 0.98, "rays": 0.8, "gray_box": 0.95, "white_box": 1.0}
CLASS_NAMES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
TITLES = {"vanilla": "Vanilla", "buzz2": "BUZz-2", "buzz8": "BUZz-8", "odds": "Odds"}
SPECIAL_NAMES = ["<script>alert(1)</script>", "=1+1", "a_b&c", "$x$", r"[a](b)|*c* \input{d} 50% #~^", "_é猫"]
TEST_IMAGE_COUNT = 2000
DEFAULT_CONFIG = {
    "format_version": 2,
    "dataset": "fmnist",
    "adversary": "adaptive",
    "data_fraction": 1.0,
    "scale": "laptop",
    "protocol": "paper",
    "precision": "float32",
    "norm": "linf",
    "search": "warm",
    "seed": 0,
    "eps": 0.15,
    "jacobian_step": 0.1,
    "steps": 10,
    "attacks": PAPER_ATTACKS,
    "image_count": 200,
    "class_names": CLASS_NAMES,
    "class_fractions": None,
    "fidelity": 0.9,
}


def build_run(defense="buzz2", baseline=True, overrides=None, behavior=None, baseline_behavior=None, **config):
    """Build a run of `defense` and, if `baseline`, of vanilla. `config` overrides DEFAULT_CONFIG.

    `behavior` sets the defense's `clean_accuracy`, `rejection_rate`, `config`, `vulnerability` (a factor on
    SUCCESS_RATES), `success_rates` (absolute, by attack), `recalls` and `robust_rates` (by class), and `info`
    (entries of its evaluation).
    """
    config = DEFAULT_CONFIG | config
    results = [_evaluate_defense(defense, config, behavior or {})]
    if baseline and defense != "vanilla":
        results.append(_evaluate_defense("vanilla", config, baseline_behavior or {}))
        for row, baseline_row in zip(results[0][0], results[1][0], strict=True):
            if row["n"]:
                difference, low, high = compute_paired_difference(row["robust_mask"], baseline_row["robust_mask"])
                row |= {"improvement": row["defense_accuracy"] - baseline_row["defense_accuracy"], "paired_n": row["n"]}
                row |= {"paired_improvement": difference, "paired_low": low, "paired_high": high}
    recipe = {"optimizer": "adam", "learning_rate": 1e-4, "batch_size": 64, "epochs": 2}
    adversary = {"name": config["adversary"], "images": 5000, "data_fraction": config["data_fraction"], "rounds": 4}
    adversary |= {"jacobian_step": config["jacobian_step"], "jacobian_sign": 1, "recipe": recipe}
    layers = [{"layer": "Conv 3x3x64", "output": "64x26x26", "parameters": 640}]
    info = {
        "command": f"blackbox-audit defense={defense}",
        "sweep_command": None,
        "overrides": overrides or {},
        "config": {"adversary": adversary, "dataset": {"split": "test"}},
        "versions": {"torch": "2.14.0"},
        "device": "cpu",
        "data": {"name": config["dataset"], "hash": "abc", "class_names": config["class_names"]},
        "synthetic_model": [] if config["adversary"] == "strong" else layers,
        "attacks": {name: _build_attack_arguments(name, config) for name in config["attacks"]},
        "evaluations": [evaluation for _, evaluation, _ in results],
    }
    table = pd.DataFrame([row for rows, _, _ in results for row in rows]).drop(columns="robust_mask")
    if config["format_version"] == 2:
        table["norm"] = config["norm"]
        info["error"] = None
        info["data"]["duplicate_attacker_images"] = 0
    else:
        table, info = migrate_table(table), migrate_info(info)  # As read_run returns it.
    return Run(table, info, {name: arrays for _, _, examples in results for name, arrays in examples.items()})


def write_and_read_tables(runs, output_directory):
    """Return the report's CSV tables by name. A missing cell is "NA" and an empty cell is NaN."""
    paths = [path for path in write_report(runs, output_directory, include_figures=False) if path.match("tables/*.csv")]
    return {path.stem: pd.read_csv(path, keep_default_na=False, na_values=[""]) for path in paths}


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _build_attack_arguments(name, config):
    if name in UNBOUNDED_ATTACKS:
        return {"search_steps": 9, "steps": 1000}
    if name in ("ifgsm", "pgd", "mim"):
        return {"eps": config["eps"], "step_size": config["eps"] / 10, "steps": config["steps"]}
    return {"eps": config["eps"]}


def _evaluate_defense(defense, config, behavior):
    """Return the defense's rows of results.csv, its evaluation in run.json, and its examples."""
    offset = zlib.crc32(defense.encode()) % 100 / 100
    defaults = {"clean_accuracy": 0.88 - 0.15 * offset, "rejection_rate": 0.1 * offset}
    defaults |= {"vulnerability": 0.2 + 0.6 * offset, "success_rates": {}, "config": {}, "info": {}}
    if defense == "vanilla":
        defaults |= {"clean_accuracy": 0.9, "rejection_rate": 0.0, "vulnerability": 1.0}
    behavior = defaults | behavior
    class_count = len(config["class_names"])
    class_fractions = np.array(config["class_fractions"] or [1 / class_count] * class_count)
    recalls = np.array(behavior.get("recalls", [behavior["clean_accuracy"]] * class_count))
    if "recalls" in behavior:
        behavior["clean_accuracy"] = float(class_fractions @ recalls)
    flat_config = {"scale.images": config["image_count"], "defense.name": defense, **behavior["config"]}
    flat_config |= {f"adversary.{key}": config[key] for key in ("jacobian_step", "data_fraction")}

    modes = [(name, targeted) for name in config["attacks"] for targeted in (False, True)]
    modes = [(name, targeted) for name, targeted in modes if not targeted or name in (*PAPER_ATTACKS, "transfer")]
    labels = np.arange(TEST_IMAGE_COUNT) % class_count
    clean_arrays = {"indices": np.arange(TEST_IMAGE_COUNT), "labels": labels, "answers": labels}
    rows, examples = [], {get_examples_name(defense, "clean"): clean_arrays}
    for attack, targeted in [*modes, ("none", False), ("noise", False)]:
        rows.append(_build_row(defense, attack, targeted, config, flat_config, behavior))
        examples[get_examples_name(defense, attack, targeted)] = _build_examples(rows[-1], labels, class_count)

    diagnostics = {}
    for fpr in (1, 10, 20, 30, 40, 50, 80) if defense == "odds" else ():
        diagnostics |= {f"clean_accuracy_at_fpr_{fpr}": 0.7 + fpr / 500, f"null_rate_at_fpr_{fpr}": 0.2 - fpr / 500}
    evaluation = {
        "defense": defense,
        "title": TITLES.get(defense, defense),
        "paper": "" if defense == "vanilla" else f"The paper of {defense}",
        "mechanisms": [] if defense == "vanilla" else ["multiple models", "image transformation"],
        "baseline": defense == "vanilla",
        "settings": flat_config,
        "diagnostics": diagnostics,
        "attacker_images": int(5000 * config["data_fraction"]),
        "headlines": _build_robustness_records(rows, config, behavior),
        "query_curves": [_build_query_curve(row) for row in rows if row["attack"] in QUERY_BUDGETS and row["n"]],
    }
    if config["format_version"] == 2:
        test_counts = TEST_IMAGE_COUNT * class_fractions
        clean_per_class = {"n": _round_counts(test_counts), "correct": _round_counts(test_counts * recalls)}
        evaluation |= {"clean_per_class": clean_per_class, "skipped_attacks": {}}
        evaluation |= {"fingerprint": None, "is_randomized": False, "is_stateful": False}
        for robustness_record in evaluation["headlines"]:
            attacked_counts = robustness_record["n"] * class_fractions * recalls / (behavior["clean_accuracy"] or 1)
            robust_counts = attacked_counts * behavior.get("robust_rates", robustness_record["accuracy"])
            fractions = (0, 0.125, 0.25, 0.5, 1)
            robustness_record["eps_curve"] = {
                "eps": [config["eps"] * fraction for fraction in fractions],
                "accuracy": [1 - (1 - robustness_record["accuracy"]) * fraction**0.7 for fraction in fractions],
            }
            robustness_record["per_class"] = {
                "n": _round_counts(attacked_counts),
                "survived": _round_counts(robust_counts),
            }
            query_count = 40000 + sum(
                row["attack_queries"] for row in rows if row["attack"] in robustness_record["attacks"]
            )
            robustness_record |= {
                "norm": config["norm"],
                "queries": query_count * (robustness_record["threat"] not in REFERENCE_ATTACKS),
            }
    return rows, evaluation | behavior["info"], examples


def _round_counts(counts):
    return [round(float(count)) for count in counts]


def _build_row(defense, attack, targeted, config, flat_config, behavior):
    is_unbounded = attack in UNBOUNDED_ATTACKS
    row = {key: config[key] for key in ("dataset", "adversary", "data_fraction", "scale", "protocol", "precision")}
    row |= {"defense": defense, "attack": attack, "targeted": targeted, "search": config["search"] * is_unbounded}
    row |= {"seed": config["seed"], "attack_seed": config["seed"], "test_images": TEST_IMAGE_COUNT}
    row |= {"clean_accuracy": behavior["clean_accuracy"], "null_rate": behavior["rejection_rate"]}
    row |= {"agreement": config["fidelity"], "queries": 40000, "scoring_queries": 5000, "copy_queries": 40000}
    identity = repr((row, flat_config, behavior["vulnerability"], _build_attack_arguments(attack, config))).encode()

    success_scale = behavior["vulnerability"] * config["eps"] / 0.15 * (0.6 + 0.4 * config["data_fraction"])
    success_rate = behavior["success_rates"].get(attack, SUCCESS_RATES.get(attack, 0.7) * success_scale)
    image_count = config["image_count"] // (4 if is_unbounded else 1) if behavior["clean_accuracy"] else 0
    success_mask = np.random.default_rng(zlib.crc32(identity)).random(image_count) < success_rate / (1 + 2 * targeted)
    success_count = int(success_mask.sum())
    low, high = compute_wilson_interval(image_count - success_count, image_count)
    return row | {
        **dict.fromkeys(["improvement", "paired_n", "paired_improvement", "paired_low", "paired_high"]),
        "eps": None if is_unbounded else 0 if attack == "none" else config["eps"],
        "n": image_count,
        "successes": success_count,
        "nulls": (image_count - success_count) // 5,
        "defense_accuracy": 1 - success_count / image_count if image_count else None,
        "ci_low": low,
        "ci_high": high,
        "successes_within_bound": success_count // 2 if is_unbounded else success_count,
        "median_l2": 0.7,
        "median_linf": 0.15,
        "no_start": image_count // 10 if attack == "rays" else None,
        "attack_queries": image_count * QUERY_BUDGETS.get(attack, 0),
        "settings_id": "s" + hashlib.sha256(identity).hexdigest()[:12],
        "robust_mask": ~success_mask,
    }


def _build_examples(row, labels, class_count):
    indices = np.arange(min(row["n"], 6))
    clean_images = np.random.default_rng(0).random((len(indices), 1, 16, 16), dtype=np.float32)
    predictions = np.where(row["robust_mask"][indices], labels[indices], (labels[indices] + 1) % class_count)
    return {
        "indices": indices,
        "clean": clean_images,
        "adversarial": clean_images * 0.8,
        "labels": labels[indices],
        "answers": np.where(indices == 2, -1, predictions),
    }


def _build_query_curve(row):
    queries = [QUERY_BUDGETS[row["attack"]] // divisor for divisor in (100, 10, 2, 1)]
    success = [row["successes"] / row["n"] * fraction for fraction in (0.2, 0.6, 0.9, 1)]
    return {"attack": row["attack"], "targeted": False, "queries": queries, "success": success}


def _build_robustness_records(rows, config, behavior):
    hard_label_attacks = [name for name in config["attacks"] if name not in REFERENCE_ATTACKS]
    attacks_by_threat_model = {}
    if transfer_attacks := [name for name in hard_label_attacks if name not in QUERY_BUDGETS]:
        attacks_by_threat_model["transfer"] = ["noise", *transfer_attacks]
    if hard_label_attacks != transfer_attacks:
        attacks_by_threat_model["query"] = ["noise", *hard_label_attacks]
    attacks_by_threat_model |= {name: [name] for name in REFERENCE_ATTACKS if name in config["attacks"]}
    image_count, robustness_records = rows[-1]["n"], []
    for threat_model, attacks in attacks_by_threat_model.items():
        robust_count = image_count - max(row["successes_within_bound"] for row in rows if row["attack"] in attacks)
        low, high = compute_wilson_interval(robust_count, image_count)
        accuracy = robust_count / image_count if image_count else 0.0
        robustness_record = {"threat": threat_model, "attacks": attacks, "eps": config["eps"], "n": image_count}
        robustness_record |= {"survived": robust_count, "accuracy": accuracy, "ci_low": low, "ci_high": high}
        robustness_records.append(robustness_record | {"overall": accuracy * behavior["clean_accuracy"]})
    return robustness_records
