import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit import AuditError
from blackbox_audit.report.write import write_report
from blackbox_audit.results.results_csv import TEXT_COLUMNS
from blackbox_audit.results.stored import find_runs, get_examples_name, read_run, write_run
from tests.report.runs import build_run, read_directory

FORMAT_1_DIRECTORY = Path(__file__).parent / "format-1"
NAMES = st.sampled_from(["=1+1", "'quoted", "NA", "null", "007", "1e5", "a,b", "a;b", "-x", "é\n", " "]) | st.text(
    st.characters(exclude_categories=["Cs", "Cc"]), min_size=1
)


def build_small_run(defense="buzz2", **config):
    return build_run(defense, attacks=["mim"], image_count=8, **config)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(name=NAMES)
def test_write_and_read_round_trip(tmp_path_factory, name):
    directory, run = tmp_path_factory.mktemp("run"), build_small_run(name, baseline=False)
    run.table[[column for column in TEXT_COLUMNS if column != "attack"]] = name
    write_run(run, directory)
    stored_run = read_run(directory)
    pd.testing.assert_frame_equal(stored_run.table, run.table.fillna(np.nan), check_dtype=False, rtol=1e-12)
    assert stored_run.info == {"format_version": 2, **run.info}
    examples_name = get_examples_name(name, "mim", False)
    np.testing.assert_equal(stored_run.examples[examples_name], run.examples[examples_name])
    assert not pd.read_csv(directory / "results.csv", dtype=str, na_filter=False).defense[0].startswith(tuple("=+-@"))


def test_different_results_are_archived_and_repeated_results_are_not(tmp_path):
    for seed in (1, 2, 2):
        write_run(build_small_run(seed=seed), tmp_path)
    assert [path.name for path in tmp_path.glob("replaced-*")] == ["replaced-1"]
    archived_run = read_run(tmp_path / "replaced-1")
    assert (archived_run.table.seed[0], set(archived_run.examples)) == (1, set(build_small_run().examples))
    assert find_runs(tmp_path) == [tmp_path]


@pytest.mark.parametrize(
    ("patch_target", "function_name", "failing_call"),
    [(np, "savez", 2), (pd.DataFrame, "to_csv", 1), (Path, "replace", 15)],
)
def test_full_disk_keeps_the_previous_run(tmp_path, monkeypatch, patch_target, function_name, failing_call):
    write_run(build_small_run(seed=1), tmp_path)
    expected, function, calls = read_directory(tmp_path), getattr(patch_target, function_name), []

    def fail_on_selected_call(*args, **kwargs):
        calls.append(args)
        if len(calls) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*args, **kwargs)

    monkeypatch.setattr(patch_target, function_name, fail_on_selected_call)
    with pytest.raises(AuditError, match=r"Cannot write the results .* No space left"):
        write_run(build_small_run(seed=2), tmp_path)
    assert read_directory(tmp_path) == expected


@pytest.mark.parametrize("defense", ["防" * 100, "x" * 300, "Vanilla", "../vanilla"])
def test_example_file_names_are_valid_and_distinct_ignoring_case(tmp_path, defense):
    run = build_small_run(defense)
    write_run(run, tmp_path)
    assert len({path.name.casefold() for path in tmp_path.glob("examples/*")}) == len(run.examples) == 10
    np.testing.assert_equal(dict(read_run(tmp_path).examples), run.examples)


def test_examples_name_is_shortened_only_when_too_long():
    assert get_examples_name("My net/2", "mim", True) == "My_net_2-mim-targeted"
    assert get_examples_name("防" * 100 + "a", "clean") != get_examples_name("防" * 100 + "b", "clean")


def test_later_format_version_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(AuditError, match="format version 3"):
        read_run(tmp_path)


def test_format_1_run_is_migrated_and_reported(tmp_path):
    run = read_run(FORMAT_1_DIRECTORY)
    pd.testing.assert_frame_equal(
        run.table, pd.read_csv(FORMAT_1_DIRECTORY / "results.csv").fillna({"search": ""}).assign(norm="linf")
    )
    evaluation = run.info["evaluations"][0]
    assert (run.info["format_version"], run.info["error"], evaluation["skipped_attacks"]) == (2, None, {})
    assert [evaluation["headlines"][0][key] for key in ("survived", "norm", "eps_curve")] == [389, "linf", None]
    write_report([run], tmp_path, include_figures=False)
    assert "84.0" in (tmp_path / "tables" / "accuracy-fmnist_sample-adaptive100.md").read_text()


def test_format_1_run_is_archived_with_its_examples_only(tmp_path):
    shutil.copytree(FORMAT_1_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").mkdir()
    for name in ("buzz2-mim-targeted", "user-mim-targeted"):
        np.savez(tmp_path / "examples" / name, answers=[7])
    write_run(build_small_run(), tmp_path)
    assert list(read_run(tmp_path / "replaced-1").examples) == ["buzz2-mim-targeted"]
    assert (tmp_path / "examples/user-mim-targeted.npz").exists()


def resave_results(directory, transform_rows=list, encoding="utf-8", **csv_options):
    shutil.copytree(FORMAT_1_DIRECTORY, directory, dirs_exist_ok=True)
    rows = list(csv.reader((directory / "results.csv").read_text().splitlines()))
    with (directory / "results.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **csv_options).writerows(transform_rows(rows))


def replace_in_cells(old_text, new_text):
    return lambda rows: [[cell.replace(old_text, new_text) for cell in row] for row in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
        {"delimiter": "\t"},
        {"delimiter": ";", "transform_rows": replace_in_cells(".", ",")},
        {"transform_rows": replace_in_cells("False", "FALSE")},
        {"transform_rows": lambda rows: [[*row, "", ""] for row in [*rows[:3], [""] * len(rows[0]), *rows[3:]]]},
    ],
)
def test_results_resaved_by_a_spreadsheet_are_read_unchanged(tmp_path, options):
    resave_results(tmp_path, **options)
    pd.testing.assert_frame_equal(read_run(tmp_path).table, read_run(FORMAT_1_DIRECTORY).table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "utf-16"}, "not UTF-8"),
        ({"transform_rows": lambda rows: [["Results"], *rows]}, "header on line 1"),
        ({"transform_rows": lambda rows: [row[1:] for row in rows]}, "lacks dataset"),
        ({"transform_rows": replace_in_cells("38168", "38.168")}, "line 2, column queries: .* got '38.168'"),
        ({"transform_rows": replace_in_cells("0.8225", "82%")}, "line 2, column clean_accuracy: .* got '82%'"),
        ({"transform_rows": replace_in_cells("0.978", "0.98")}, "line 3, column defense_accuracy: .*unrounded"),
        ({"transform_rows": replace_in_cells("False", "FALSCH")}, "column targeted: expected True or False"),
        ({"transform_rows": replace_in_cells("buzz2", "Buzz2")}, "defense 'Buzz2', but run.json lists"),
        ({"transform_rows": lambda rows: [rows[0], ["Fmnist", *rows[1][1:]], *rows[2:]]}, "line 2, column dataset"),
        ({"transform_rows": lambda rows: [*rows, rows[1]]}, "line 30, .* one row per defense"),
    ],
)
def test_altered_results_are_rejected_with_the_cause(tmp_path, options, message):
    resave_results(tmp_path, **options)
    with pytest.raises(AuditError, match=message):
        read_run(tmp_path)
