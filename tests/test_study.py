"""scripts/study.py selects the unpublished jobs, and publishes finished runs."""

import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

from scripts.study import (
    ATTACK_BY_REPORT,
    Job,
    build_sweep_overrides,
    find_finished_jobs,
    list_jobs,
    main,
    publish_runs,
)

PUBLISHED_DIRECTORY = Path(__file__).parents[1] / "docs" / "results"


def test_study_has_fourteen_defenses_in_each_table():
    assert Counter(job.report for job in set(list_jobs())) == {"grid": 2 * 6 * 14, "standard": 2 * 14, "seeds": 3}


def test_each_published_run_is_a_distinct_job_of_the_study():
    published_runs = find_finished_jobs(PUBLISHED_DIRECTORY)
    assert set(published_runs) <= set(list_jobs())
    paths = [path for report in ATTACK_BY_REPORT for path in (PUBLISHED_DIRECTORY / report).rglob("run.json")]
    assert set(published_runs.values()) == {path.parent for path in paths}


def test_sweep_runs_its_jobs_and_a_trial_is_not_published(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr("blackbox_audit.report.figures.PLOT_FUNCTIONS", [])
    jobs = [Job("grid", "fmnist_sample", "adaptive25", 1, defense) for defense in ("fd", "vanilla")]
    (overrides,) = build_sweep_overrides(jobs, tmp_path / "trial, with spaces")
    run_cli("-m", *overrides, "attack.methods=[fgsm]")
    run_directories = sorted(path.parent.name[:-9] for path in tmp_path.glob("trial, with spaces/grid/*/run.json"))
    assert run_directories == ["fmnist_sample-fd-adaptive25", "fmnist_sample-vanilla-adaptive25"]

    publish_runs(tmp_path / "trial, with spaces", tmp_path / "published")
    assert not (tmp_path / "published").exists()


def test_publishing_replaces_the_run_of_the_same_job_and_keeps_the_others(tmp_path):
    published_directory, output_directory = tmp_path / "published", tmp_path / "output"
    shutil.copytree(PUBLISHED_DIRECTORY / "seeds", published_directory / "seeds")
    published_runs = find_finished_jobs(published_directory)
    replaced_run = published_runs[Job("seeds", "fmnist", "adaptive", 2, "buzz2")]
    new_run = shutil.copytree(replaced_run, output_directory / "seeds" / "new")
    (new_run / "run.json").write_text((new_run / "run.json").read_text() + "\n\n")

    publish_runs(output_directory, published_directory)
    assert find_finished_jobs(published_directory) == published_runs
    assert (replaced_run / "run.json").read_bytes() == (new_run / "run.json").read_bytes()


def test_run_action_starts_only_the_unpublished_jobs(monkeypatch, tmp_path):
    new_jobs = [Job("grid", "fmnist", "pure", 9, defense) for defense in ("fd", "adp")]
    run_command = Mock(return_value=Mock(returncode=0))
    monkeypatch.setattr("scripts.study.list_jobs", lambda: [Job("seeds", "fmnist", "adaptive", 2, "buzz2"), *new_jobs])
    monkeypatch.setattr("scripts.study.subprocess", Mock(run=run_command))
    shutil.copytree(PUBLISHED_DIRECTORY / "seeds", tmp_path / "published" / "seeds")
    monkeypatch.setattr("sys.argv", ["study", "run", str(tmp_path), str(tmp_path / "published"), "+launcher=joblib"])
    main()
    (call,) = run_command.call_args_list
    assert {"src.main", "defense=fd,adp", "adversary=pure", "seed=9", "+launcher=joblib"} <= set(call.args[0])
