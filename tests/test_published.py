"""The study in docs/results/ opens, rebuilds its tables, and agrees with the manual and the README."""

import math
from collections import defaultdict
from itertools import product
from statistics import fmean

import pytest
from scipy.stats import binomtest

from blackbox_audit.results.stored import find_runs, read_run
from tests.published_runs import (
    DATASET_TITLES,
    STUDY_DIRECTORY,
    format_percent,
    iterate_stored_runs,
    load_grid_cells,
    parse_markdown_table,
)
from tests.report.runs import write_and_read_tables

ATTACK_TITLES = {"cw": "C&W*", "ead": "EAD*", "none": "No attack", "noise": "Noise"}


def compute_grid_cells(dataset):
    cells, grid = {}, load_grid_cells(dataset)
    for defense in {defense for defense, _, _ in grid}:
        pure, adaptive = grid[defense, "pure", 100], grid[defense, "adaptive", 100]
        cells[adaptive.title] = {
            "Clean": format_percent(adaptive.totals["clean_accuracy"]),
            "Rejected": format_percent(adaptive.totals["null_rate"]),
            "Pure": format_percent(pure.robustness_record["accuracy"]),
            "Adaptive": format_percent(adaptive.robustness_record["accuracy"]),
        }
        if defense != "vanilla":
            cells[adaptive.title]["Largest gain"] = f"{100 * max(pure.largest_gain, adaptive.largest_gain):+.1f}"
    return cells


def compute_data_fraction_cells(dataset):
    cells = defaultdict(dict)
    for (_, adversary, percentage), cell in load_grid_cells(dataset).items():
        if adversary == "adaptive":
            cells[cell.title][f"{percentage}%"] = format_percent(cell.robustness_record["accuracy"])
    return cells


def compute_seed_cells():
    cells = defaultdict(dict)
    for _, config, evaluations in iterate_stored_runs("seeds"):
        for evaluation in evaluations:
            cells[evaluation["title"]][str(config["seed"])] = format_percent(evaluation["headlines"][0]["accuracy"])
    return cells


def format_robust_accuracy(row, record):
    """The product of two rates, with their Wilson intervals from SciPy combined in quadrature."""
    test_count = int(row["test_images"])
    clean = binomtest(round(float(row["clean_accuracy"]) * test_count), test_count)
    conditional = binomtest(record["survived"], record["n"])
    limits = zip(clean.proportion_ci(method="wilson"), conditional.proportion_ci(method="wilson"), strict=True)
    lower_error, upper_error = (
        math.hypot(
            conditional.statistic * (clean_limit - clean.statistic),
            clean.statistic * (conditional_limit - conditional.statistic),
        )
        for clean_limit, conditional_limit in limits
    )
    value = clean.statistic * conditional.statistic
    return "{} [{}, {}]".format(*map(format_percent, (value, max(value - lower_error, 0), value + upper_error)))


def compute_leaderboard_cells(dataset):
    cells = {}
    for (row, *_), _, (evaluation, *_) in iterate_stored_runs("standard", dataset):
        cells[evaluation["title"]] = {
            "Clean": format_percent(row["clean_accuracy"]),
            "Rejected": format_percent(row["null_rate"]),
            **{f"`{record['threat']}`": format_robust_accuracy(row, record) for record in evaluation["headlines"]},
        }
    return cells


def compute_readme_cells():
    cells = defaultdict(dict)
    for dataset, dataset_title in DATASET_TITLES.items():
        for title, row in compute_leaderboard_cells(dataset).items():
            clean_cell = row["Clean"] + (f" ({row['Rejected']} rejected)" if float(row["Rejected"]) else "")
            cells[title] |= {f"{dataset_title}, clean": clean_cell, f"{dataset_title}, attacked": row["`query`"]}
    return cells


def format_model_and_eps(config):
    return f"{config['defense']['name']} at {255 * config['eps']:.0f}/255"


def compute_attack_success_cells():
    cells = {}
    for _, config, (evaluation, *_) in iterate_stored_runs("robust-models"):
        records = evaluation["headlines"]
        if records[0]["n"] == 500:
            success_counts = {record["threat"]: record["n"] - record["survived"] for record in records}
            cells[format_model_and_eps(config)] = {
                **{f"`{name}`": format_percent(count / 500) for name, count in success_counts.items()},
                "`query` / `white_box`": format_percent(success_counts["query"] / success_counts["white_box"]),
            }
    return cells


def compute_white_box_cells():
    return {
        format_model_and_eps(config): f"{100 * evaluation['headlines'][0]['overall']:.2f}"
        for _, config, (evaluation,) in iterate_stored_runs("robust-models")
        if evaluation["headlines"][0]["n"] > 500
    }


def format_table_name(row):
    percentage = f"{100 * float(row['data_fraction']):.0f}" if row["adversary"] == "adaptive" else ""
    return f"accuracy-{row['dataset']}-{row['adversary']}{percentage}"


def count_expected_rows(report_name):
    """Seeds share a row. A baseline that was trained on two machines has two results for one seed, and two rows."""
    results = defaultdict(lambda: defaultdict(set))
    for rows, _, _ in iterate_stored_runs(report_name):
        for row in rows:
            if row["attack"] == "none":
                results[format_table_name(row), row["defense"]][row["seed"]].add(row["settings_id"])
    return {key: max(map(len, results_by_seed.values())) for key, results_by_seed in results.items()}


def collect_expected_accuracies(report_name):
    """Return {(table name, defense, column): {seed: values}} for the accuracy tables."""
    values = defaultdict(lambda: defaultdict(set))
    for rows, _, _ in iterate_stored_runs(report_name):
        for row in rows:
            attack_column = ATTACK_TITLES.get(row["attack"], row["attack"].upper())
            if row["attack"] not in ("none", "noise"):
                attack_column += " T" if row["targeted"] == "True" else " U"
            fields = {attack_column: "defense_accuracy", "Clean": "clean_accuracy", "Null rate": "null_rate"}
            for column, field in fields.items():
                values[format_table_name(row), row["defense"], column][row["seed"]].add(float(row[field]))
    return values


@pytest.mark.parametrize("report_name", ["grid", "seeds"])
def test_rebuilt_tables_match_the_stored_results(report_name, tmp_path):
    runs = [read_run(directory) for directory in find_runs(STUDY_DIRECTORY / report_name)]
    conditions = {tuple(row) for run in runs for row in run.table[["scale", "protocol", "precision", "seed"]].values}
    seeds = (1, 2, 3) if report_name == "seeds" else (1,)
    assert conditions == {("laptop", "paper", "float32", seed) for seed in seeds}

    tables, row_counts = write_and_read_tables(runs, tmp_path), count_expected_rows(report_name)
    for (table_name, defense, column), values_by_seed in collect_expected_accuracies(report_name).items():
        actual = tables[table_name].set_index("Defense").loc[[defense], column].astype(float)
        expected = {fmean(values) for values in product(*values_by_seed.values())}
        assert sorted(set(actual)) == pytest.approx(sorted(expected))
        assert len(actual) == row_counts[table_name, defense]


@pytest.mark.parametrize("dataset", DATASET_TITLES)
def test_manual_matches_the_grid(dataset):
    assert parse_markdown_table("docs/results.md", DATASET_TITLES[dataset]) == compute_grid_cells(dataset)


@pytest.mark.parametrize("dataset", DATASET_TITLES)
def test_manual_matches_the_standard_audits(dataset):
    table = parse_markdown_table("docs/leaderboard.md", DATASET_TITLES[dataset])
    assert table == compute_leaderboard_cells(dataset)


def test_readme_matches_the_standard_audits():
    assert parse_markdown_table("README.md", "Defense") == compute_readme_cells()


def test_manual_matches_the_audits_of_robust_models():
    assert parse_markdown_table("docs/standard-attack.md", "Attack success") == compute_attack_success_cells()
    table = parse_markdown_table("docs/standard-attack.md", "Robust accuracy")
    assert {name: row["`white_box`"] for name, row in table.items()} == compute_white_box_cells()


@pytest.mark.parametrize("dataset", DATASET_TITLES)
def test_manual_matches_the_data_fractions(dataset):
    table = parse_markdown_table("docs/results.md", f"{DATASET_TITLES[dataset]}, data fraction")
    assert table == compute_data_fraction_cells(dataset)


def test_manual_matches_the_seeds():
    assert parse_markdown_table("docs/results.md", "Seed") == compute_seed_cells()
