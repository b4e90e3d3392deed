import errno
import re
from datetime import datetime
from unittest.mock import Mock

import pytest

from blackbox_audit.cli.job import Job
from blackbox_audit.cli.main import main
from blackbox_audit.results.stored import read_run

CHINESE_NAME = "防御" * 50


@pytest.fixture
def job_directories(monkeypatch):
    """Replace the audit of each job with a function that appends its output directory to the returned list."""
    directories = []
    monkeypatch.setattr(Job, "run_and_store_audit", lambda job, *configs: directories.append(job.output_directory))
    return directories


@pytest.fixture
def run_with_default_directories(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", Mock())

    def run_main(*arguments):
        monkeypatch.setattr("sys.argv", ["blackbox-audit", *arguments])
        main()

    return run_main


def test_launches_in_the_same_second_use_distinct_directories(
    run_with_default_directories, job_directories, monkeypatch
):
    monkeypatch.setattr("hydra.core.utils.datetime", Mock(now=lambda: datetime(2027, 1, 1)))
    for arguments in ([], [], ["-m", "seed=0,1"], ["-m", "seed=0,1"]):
        run_with_default_directories(*arguments)
    assert all("2027-01-01_00-00-00" in str(directory) for directory in job_directories)
    assert len(set(job_directories)) == 6
    assert len({directory.parent for directory in job_directories[2:]}) == 2


@pytest.mark.parametrize("mode", ["--run", "--multirun"])
def test_long_non_ascii_option_name_is_truncated_in_directory_name(
    run_with_default_directories, job_directories, tmp_path, mode
):
    option_name = CHINESE_NAME[:83]  # With its extension, the longest that fits in a file name.
    (tmp_path / "defense").mkdir()
    (tmp_path / "defense" / f"{option_name}.yaml").write_text("defaults: [fd]")
    (tmp_path / "experiment").mkdir()
    experiment = f"# @package _global_\ndefaults:\n  - override /defense: {option_name}"
    (tmp_path / "experiment" / "long_name.yaml").write_text(experiment, encoding="utf-8")
    run_with_default_directories(mode, "--config-dir=.", "+experiment=long_name")
    assert CHINESE_NAME[:20] in job_directories[0].name


def test_sweep_stores_defense_name_of_100_chinese_characters(run_cli, threshold_defense_overrides):
    sweep_directory = run_cli("-m", *threshold_defense_overrides, f"defense.name='{CHINESE_NAME}'")
    (run_file,) = sweep_directory.glob("*/run.json")
    assert set(read_run(run_file.parent).table.defense) == {CHINESE_NAME}


@pytest.mark.parametrize(
    ("mode", "key"),
    [("--run", "hydra.run.dir"), ("--run", "cache_dir"), ("-m", "hydra.sweep.dir"), ("-m", "cache_dir")],
)
def test_directory_below_a_file_fails_before_first_job(run_cli, job_directories, tmp_path, mode, key):
    (tmp_path / "file").touch()
    directory = tmp_path / "file" / "directory"
    with pytest.raises(SystemExit, match=re.escape(f"Error: {key}: cannot write to {directory}: Not a directory.")):
        run_cli(mode, f"{key}={directory}")
    assert job_directories == []


def test_existing_read_only_output_directory_fails_before_job(run_cli, job_directories, tmp_path, monkeypatch):
    # Permission bits do not apply to root.
    monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    with pytest.raises(SystemExit, match=r"hydra\.run\.dir: cannot write to .*: Read-only file system"):
        run_cli(output_directory=tmp_path)
    assert job_directories == []
