"""The figures in the sentences of the README and the manual agree with the stored runs."""

from collections import Counter

import pytest
from scipy.stats import binomtest

from tests.published_runs import (
    DATASET_TITLES,
    format_percent,
    iterate_stored_runs,
    load_grid_cells,
    read_page,
)


@pytest.fixture(scope="module")
def grids():
    return {dataset: load_grid_cells(dataset) for dataset in DATASET_TITLES}


def get_clean_accuracy(grid, defense):
    return float(grid[defense, "adaptive", 100].totals["clean_accuracy"])


def compute_largest_gains(grids):
    """Return the maximum over the variants of each defense, over both datasets and over the adversaries."""
    gains = {}
    for grid in grids.values():
        for (defense, _, _), cell in grid.items():
            if defense != "vanilla":
                name = defense.rstrip("0123456789")
                gains[name] = max(gains.get(name, -1), cell.largest_gain)
    return gains


def compute_max_interval_margin(records):
    tests = [binomtest(record["survived"], record["n"]) for record in records]
    return max(abs(limit - test.statistic) for test in tests for limit in test.proportion_ci(method="wilson"))


def test_every_table_has_every_reported_defense(grids):
    defense_counts = Counter((dataset, *key[1:]) for dataset, grid in grids.items() for key in grid)
    assert list(defense_counts.values()) == [14] * 12


def test_only_buzz_gains_25_points(grids):
    gains = compute_largest_gains(grids)
    assert gains.pop("buzz") >= 0.25 > max(gains.values())
    assert len(gains) == 8
    assert f"Eight do, with at most {format_percent(max(gains.values()))}" in read_page("docs/results.md")


def test_clean_accuracies_compared_with_the_paper(grids):
    page, fmnist, cifar10 = read_page("docs/results.md"), grids["fmnist"], grids["cifar10"]
    assert f"| {format_percent(get_clean_accuracy(fmnist, 'adp'))}%, with far smaller networks" in page
    gains = (get_clean_accuracy(grid, "adp") - get_clean_accuracy(grid, "vanilla") for grid in grids.values())
    assert "It is {} and {} points higher".format(*map(format_percent, gains)) in page
    accuracies = (format_percent(get_clean_accuracy(cifar10, defense)) for defense in ("bart1", "bart10"))
    assert "{}% with one group and {}% with ten".format(*accuracies) in page


def test_accuracy_of_bart_without_an_attack(grids):
    cells = grids["fmnist"]["bart8", "adaptive", 100], grids["cifar10"]["bart10", "adaptive", 100]
    accuracies = (format_percent(cell.totals["defense_accuracy"]) for cell in cells)
    page = read_page("docs/results.md")
    assert "leaves {}% correct with eight groups on Fashion-MNIST, and {}% with ten".format(*accuracies) in page
    vanilla_rows = grids["cifar10"]["vanilla", "adaptive", 100].rows.values()
    assert f"Vanilla keeps {format_percent(min(float(row['defense_accuracy']) for row in vanilla_rows))}%" in page


def test_fidelity_against_vanilla(grids):
    fidelities = (
        format_percent(grids[dataset]["vanilla", adversary, 100].totals["agreement"])
        for dataset in ("cifar10", "fmnist")
        for adversary in ("adaptive", "pure")
    )
    sentence = "it is {}% (adaptive) and {}% (pure), against {}% and {}% on Fashion-MNIST"
    assert sentence.format(*fidelities) in read_page("docs/results.md")


def test_successes_of_the_minimum_norm_attacks(grids):
    cells = [cell for grid in grids.values() for key, cell in grid.items() if key[:2] == ("vanilla", "adaptive")]
    rows = [row for cell in cells for row in cell.rows.values()]
    success_count, image_count = max((int(row["successes"]), row["n"]) for row in rows if row["search"])
    assert f"on at most {success_count} of {image_count} images" in read_page("docs/results.md")


def test_widest_intervals(grids):
    records = [cell.robustness_record for grid in grids.values() for key, cell in grid.items() if key[2] == 100]
    assert f"up to {format_percent(compute_max_interval_margin(records))} points" in read_page("docs/results.md")
    records = [
        record for *_, (evaluation,) in iterate_stored_runs("robust-models") for record in evaluation["headlines"]
    ]
    margin = format_percent(compute_max_interval_margin(records))
    assert f"reach {margin} points either way" in read_page("docs/standard-attack.md")


def test_variation_across_seeds():
    runs = sorted(iterate_stored_runs("seeds"), key=lambda run: run[1]["seed"])
    accuracies = [[100 * evaluation["headlines"][0]["accuracy"] for evaluation in run[2]] for run in runs]
    vanilla_accuracies, page = [vanilla for _, vanilla in accuracies], read_page("docs/results.md")
    assert f"spans {max(vanilla_accuracies) - min(vanilla_accuracies):.0f} points" in page
    assert "lead is {:.0f}, {:.0f} and {:.0f} points".format(*(buzz - vanilla for buzz, vanilla in accuracies)) in page
    for defense in "buzz2", "vanilla":
        clean_accuracies = [
            float(row["clean_accuracy"]) for rows, *_ in runs for row in rows if row["defense"] == defense
        ]
        assert max(clean_accuracies) - min(clean_accuracies) < 0.01


def test_every_defense_of_the_leaderboard_is_broken_on_most_images():
    for *_, (evaluation, *_) in iterate_stored_runs("standard"):
        (record,) = (record for record in evaluation["headlines"] if record["threat"] == "query")
        assert record["ci_high"] < 0.5, evaluation["title"]


def test_standard_audits_have_the_stated_conditions():
    for rows, config, _ in iterate_stored_runs("standard"):
        assert (config["seed"], config["attack"]["images"], config["attack"]["guided_queries"]) == (1, 500, 1000)
        row = next(row for row in rows if row["attack"] == "transfer")
        assert (row["scale"], row["precision"], row["test_images"], row["n"]) == ("laptop", "float32", "10000", "500")
        assert (int(row["copy_queries"]), float(row["eps"])) == (
            40_000,
            {"fmnist": 0.15, "cifar10": 0.05}[row["dataset"]],
        )
