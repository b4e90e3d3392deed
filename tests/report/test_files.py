"""Writing a report, and rebuilding it from stored results."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from blackbox_audit import AuditError
from blackbox_audit.report import figures
from blackbox_audit.report.command import main
from blackbox_audit.report.summary import build_summary
from blackbox_audit.report.write import save_run, write_report
from blackbox_audit.results.stored import find_runs, read_run, write_run
from tests.report.runs import build_run, read_directory


@pytest.fixture(autouse=True)
def render_only_the_example_figure(monkeypatch):
    monkeypatch.setattr(figures, "PLOT_FUNCTIONS", figures.PLOT_FUNCTIONS[-1:])


def write_text_files(directory, relative_paths, text="user data"):
    paths = [directory / relative_path for relative_path in relative_paths]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return paths


def test_moved_runs_without_examples_rebuild_the_same_tables(tmp_path):
    runs = [build_run("=1+1", seed=seed, attacks=("mim", "cw")) for seed in (0, 1, 2)]
    runs.append(build_run("odds", eps=0.1, attacks=["mim"]))
    runs.append(build_run(behavior={"clean_accuracy": 0, "rejection_rate": 1}, attacks=["mim"]))
    write_report(runs, tmp_path / "live", include_figures=False)
    for index, run in enumerate(reversed(runs)):
        write_run(run, tmp_path / "sweep" / str(index))
        shutil.rmtree(tmp_path / "sweep" / str(index) / "examples")
    moved_directory = (tmp_path / "sweep").rename(tmp_path / "moved")
    main([str(moved_directory), str(moved_directory / "0")])
    assert read_directory(moved_directory / "tables") == read_directory(tmp_path / "live/tables")
    assert not list(moved_directory.glob("figures/examples-*"))


def test_output_option_leaves_the_run_directory_unchanged(tmp_path):
    write_run(build_run(attacks=["mim"], baseline=False), tmp_path / "run")
    expected = read_directory(tmp_path / "run")
    main([str(tmp_path / "run"), "--output", str(tmp_path / "new/output")])
    assert (tmp_path / "new/output/figures/examples-fmnist.png").is_file()
    assert read_directory(tmp_path / "run") == expected


@pytest.mark.parametrize(
    ("corrupt_run", "message"),
    [
        (shutil.rmtree, "is not a directory"),
        (lambda directory: (directory / "run.json").unlink(), "no finished run"),
        (lambda directory: (directory / "run.json").write_text("{"), "readable run.json"),
        (
            lambda directory: (directory / "results.csv").write_text(
                (directory / "results.csv").read_text().replace(",norm", ",other")
            ),
            "results.csv: the header on line 1 lacks norm",
        ),
        (lambda directory: (directory / "run.json").write_text('{"format_version": 1}'), "run.json.*evaluations"),
        (lambda directory: (directory / "examples/buzz2-clean.npz").write_bytes(b"PK\x03\x04"), "clean.npz is corrupt"),
    ],
)
def test_corrupt_run_exits_with_the_cause(tmp_path, corrupt_run, message):
    write_run(build_run(attacks=["mim"], baseline=False), tmp_path / "run")
    corrupt_run(tmp_path / "run")
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "run")])


def test_save_run_writes_the_summary(tmp_path):
    run = build_run(attacks=("mim", "rays"))
    assert save_run(run, tmp_path, include_figures=False) == tmp_path / "report.html"
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "summary.csv"), build_summary(run))


@pytest.mark.parametrize("is_run_directory", [False, True])
def test_report_of_several_runs_keeps_a_summary_only_beside_its_run(tmp_path, is_run_directory):
    runs = [build_run(attacks=("mim",), seed=seed) for seed in (0, 1)]
    if is_run_directory:
        write_run(runs[0], tmp_path)
    write_report(runs[:1], tmp_path, include_figures=False)
    write_report(runs, tmp_path, include_figures=False)
    assert (tmp_path / "summary.csv").exists() == is_run_directory


def test_new_report_deletes_only_obsolete_generated_files(special_names_report, tmp_path):
    directory = Path(shutil.copytree(special_names_report, tmp_path / "report"))
    user_paths = write_text_files(directory, ["tables/user.tex", "figures/user.png"])
    written_paths = write_report([build_run()], directory, include_figures=False)
    manifests = [directory / ".written", directory / "tables/.written"]
    assert {directory / path for path in read_directory(directory)} == {*written_paths, *user_paths, *manifests}


@pytest.mark.parametrize(
    "relative_path",
    [
        *("report.html", "summary.csv", "tables/headlines.md", "results.csv", "run.json"),
        *("examples", "examples/buzz2-clean.npz", "examples/user-clean.npz"),
    ],
)
def test_save_run_never_modifies_a_user_file(tmp_path, relative_path):
    (user_path,) = write_text_files(tmp_path, [relative_path])
    runs = [build_run(attacks=["mim"], seed=seed) for seed in (0, 1)]
    html_paths = {save_run(run, tmp_path, include_figures=False) for run in (runs[0], runs[1], runs[1])}
    assert user_path.read_text() == "user data"
    (html_path,), (run_directory,) = html_paths, find_runs(tmp_path)
    assert "BUZz-2" in html_path.read_text()
    stored_run = read_run(run_directory)
    assert set(stored_run.table.seed) == {1}
    assert {name: len(arrays) for name, arrays in stored_run.examples.items()} == {
        name: len(arrays) for name, arrays in runs[1].examples.items()
    }
    assert set(read_run(run_directory / "replaced-1").table.seed) == {0}


def test_command_keeps_user_files_and_edited_tables(tmp_path, capsys):
    write_run(build_run(attacks=["mim"]), tmp_path / "run")
    arguments = [str(tmp_path / "run"), "--output", str(tmp_path / "paper")]
    user_paths = write_text_files(tmp_path / "paper", ["report.html", "figures/examples-fmnist.png"])
    main(arguments)
    user_paths += write_text_files(tmp_path / "paper", ["tables/headlines.tex"])
    main(arguments)
    assert [path.read_text() for path in user_paths] == ["user data"] * 3
    assert r"\toprule" in (tmp_path / "paper/tables/headlines.2.tex").read_text()
    assert str(tmp_path / "paper/report.2.html") in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.3.*"))


def test_report_of_format_1_is_replaced_in_place(tmp_path):
    write_text_files(tmp_path, ["tables/headlines.md", "tables/obsolete.md"], "generated")
    (tmp_path / "tables/.written").write_text("headlines.md\nobsolete.md\n")
    (tmp_path / "report.html").write_text('<link rel="icon" href="data:,">\n<title>Blackbox Audit: fmnist</title>')
    write_report([build_run(attacks=["mim"])], tmp_path, include_figures=False)
    assert all("BUZz-2" in (tmp_path / name).read_text() for name in ("report.html", "tables/headlines.md"))
    assert not (tmp_path / "tables/obsolete.md").exists()


@pytest.mark.parametrize("method_name", ["write_bytes", "replace"])
def test_full_disk_keeps_the_previous_report(tmp_path, monkeypatch, method_name):
    write_report([build_run()], tmp_path, include_figures=False)
    expected, method, calls = read_directory(tmp_path), getattr(Path, method_name), []

    def fail_on_fifth_call(path, argument):
        calls.append(path)
        if len(calls) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return method(path, argument)

    monkeypatch.setattr(Path, method_name, fail_on_fifth_call)
    with pytest.raises(AuditError, match=r"Cannot write the report .* No space left"):
        write_report([build_run(seed=1)], tmp_path, include_figures=False)
    assert read_directory(tmp_path) == expected


def test_dataset_names_that_collide_after_sanitizing_get_distinct_files(tmp_path):
    paths = write_report([build_run(dataset=name) for name in ("../a b", "../A/b")], tmp_path, include_figures=False)
    assert len({path.name.lower() for path in paths if path.match("tables/accuracy-*.md")}) == 2


def test_tables_import_neither_matplotlib_nor_torch(tmp_path):
    write_run(build_run(), tmp_path)
    script = """
import sys, pathlib
from blackbox_audit.report import command, write
directory = pathlib.Path(sys.argv[1])
write.write_report([command.read_run(directory)], directory, include_figures=False)
print(sorted({"matplotlib", "torch", "hydra"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "[]"
