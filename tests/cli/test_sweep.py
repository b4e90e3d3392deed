import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from blackbox_audit.cli.job import Job
from blackbox_audit.report import command as report_command

GRID_ARGUMENTS = ["-m", "+experiment=fmnist_vanilla", "attack=pgd", "adversary.jacobian_step=0.1,0.2"]


def read_results(sweep_directory):
    return sorted(path.with_name("results.csv").read_text() for path in sweep_directory.glob("*/run.json"))


def start_sweep_process(directory, *arguments):
    overrides = [
        "scale=smoke",
        "logger=none",
        f"cache_dir={directory / 'cache'}",
        f"hydra.sweep.dir={directory / 'out'}",
    ]
    command = [sys.executable, "-c", "from blackbox_audit.cli.main import main; main()"]
    return subprocess.Popen([*command, *GRID_ARGUMENTS, *overrides, *arguments], stdout=subprocess.DEVNULL)


def wait_for_cache_entries(process, cache_directory, entry_count):
    while len(list(cache_directory.glob("*/*.pt"))) < entry_count:
        assert process.poll() is None
        time.sleep(0.005)


@pytest.fixture(scope="module")
def reference_sweep(run_cli):
    """The directory of a sequential, uninterrupted sweep."""
    return run_cli(*GRID_ARGUMENTS)


def test_swept_key_is_a_column_of_sweep_table(reference_sweep):
    assert len(read_results(reference_sweep)) == 2
    assert set(pd.read_csv(reference_sweep / "tables" / "sweep.csv")["adversary.jacobian_step"]) == {0.1, 0.2}


def test_tables_rebuilt_from_copied_sweep_equal_original_tables(reference_sweep, tmp_path):
    copied_sweep = shutil.copytree(
        reference_sweep, tmp_path / "copy", ignore=shutil.ignore_patterns("tables", "figures")
    )
    report_command.main([str(copied_sweep)])
    original_tables, rebuilt_tables = (
        {path.name: path.read_bytes() for path in (directory / "tables").iterdir()}
        for directory in (reference_sweep, copied_sweep)
    )
    assert original_tables == rebuilt_tables
    assert "sweep.tex" in original_tables


def test_sweep_resumed_after_signals_and_cache_corruption_equals_reference(run_cli, reference_sweep, tmp_path):
    process = start_sweep_process(tmp_path)
    wait_for_cache_entries(process, tmp_path / "cache", 2)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert read_results(tmp_path / "out") == []

    process = start_sweep_process(tmp_path)
    wait_for_cache_entries(process, tmp_path / "cache", 8)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    largest_entry = max((tmp_path / "cache").glob("*/*.pt"), key=os.path.getsize)
    os.truncate(largest_entry, largest_entry.stat().st_size // 2)
    resumed_sweep = run_cli(*GRID_ARGUMENTS, f"cache_dir={tmp_path / 'cache'}", output_directory=tmp_path / "out")
    assert read_results(resumed_sweep) == read_results(reference_sweep)


@pytest.mark.parametrize(
    "launcher_overrides", [["+launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_launcher_results_equal_sequential_results(reference_sweep, tmp_path, launcher_overrides):
    assert start_sweep_process(tmp_path, *launcher_overrides).wait() == 0
    assert read_results(tmp_path / "out") == read_results(reference_sweep)
    expected_names, job_names = (
        {path.parent.name for path in directory.glob("*/run.json")} for directory in (reference_sweep, tmp_path / "out")
    )
    assert job_names == expected_names
    assert (tmp_path / "out" / "report.html").exists()


def test_failed_job_is_listed_and_other_jobs_finish(run_cli, tmp_path):
    with pytest.raises(SystemExit, match=r"1 job failed\.\neps: .*\n .*eps=-1"):
        run_cli(*GRID_ARGUMENTS[:3], "eps=-1,0.1", output_directory=tmp_path)
    assert len(read_results(tmp_path)) == 1
    assert (tmp_path / "report.html").exists()


def test_killed_joblib_worker_is_recorded_with_its_signal(run_cli, threshold_defense_overrides, tmp_path):
    arguments = ["+launcher=joblib", "hydra.launcher.n_jobs=2", "+defense.arguments.kill=true"]
    with pytest.raises(SystemExit, match=r"1 job failed\.\n.*SIGKILL.*\n .*kill=[Tt]rue"):
        run_cli("-m", *threshold_defense_overrides, *arguments, output_directory=tmp_path / "out")
    (error_file,) = (tmp_path / "out").glob("*/error.txt")
    assert "SIGKILL" in error_file.read_text()


def test_killed_submitit_worker_is_recorded_and_later_job_is_reported(
    run_cli, threshold_defense_overrides, tmp_path, monkeypatch
):
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0)  # It would wait 15 s for the missing result file.
    arguments = ["hydra/launcher=submitit_local", "+defense.arguments.kill=true,false"]
    with pytest.raises(SystemExit, match=r"1 job failed\.\nJob \d+ ended without a result.*\n .*kill=[Tt]rue"):
        run_cli("-m", *threshold_defense_overrides, *arguments, output_directory=tmp_path / "out")
    assert len(read_results(tmp_path / "out")) == len(list((tmp_path / "out").glob("*/error.txt"))) == 1
    assert (tmp_path / "out" / "report.html").exists()


def test_missing_dataset_fails_before_first_job(run_cli, tmp_path):
    dataset_overrides = ["dataset=custom", "eps=0.1", f"dataset.root={tmp_path / 'missing'}"]
    with pytest.raises(SystemExit, match="does not exist"):
        run_cli(*GRID_ARGUMENTS, *dataset_overrides, output_directory=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_paper_grid_skips_unreported_defenses_and_accepts_axis_overrides(run_cli, monkeypatch, capsys):
    defense_names = []
    monkeypatch.setattr(
        Job, "run_and_store_audit", lambda job, composed_config, config: defense_names.append(config.defense.name)
    )
    run_cli("+experiment=paper_tables", "dataset=fmnist_sample", "adversary=pure")
    assert sorted(defense_names) == [
        *("adp", "bart1", "bart4", "bart6", "bart8", "buzz2", "buzz8"),
        *("comdefend", "distc", "ecoc", "fd", "kwta", "odds", "vanilla"),
    ]
    assert "14 jobs at smoke scale" in capsys.readouterr().err


def test_job_stores_job_command_and_sweep_command(reference_sweep):
    run_records = [json.loads(path.read_text()) for path in reference_sweep.glob("*/run.json")]
    assert {record["overrides"]["adversary.jacobian_step"] for record in run_records} == {"0.1", "0.2"}
    for record in run_records:
        assert record["command"].startswith("blackbox-audit +experiment=fmnist_vanilla")
        assert record["sweep_command"].startswith("blackbox-audit -m +experiment=fmnist_vanilla")
