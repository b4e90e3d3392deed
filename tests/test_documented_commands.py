"""The shell commands in the README and the manual run, at smoke scale and without a download."""

import re
import shlex
import subprocess
import tomllib
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks import run as benchmark_command
from blackbox_audit.cli.job import Job
from blackbox_audit.report import command as report_command
from blackbox_audit.results.stored import find_runs, read_run
from tests.doc_pages import ROOT, extract_code_blocks, find_commands, list_commands

MAKE_RECIPES = {
    "run": "python -m src.main +experiment=fmnist_buzz",
    "tables": "python -m src.main +experiment=paper_tables",
    "study": "python -m scripts.study run outputs/study docs/results",  # tests/test_study.py runs it
    "bench": "python -m benchmarks.run",
    "test": "pytest -n 2 --dist loadfile",
}
INSTALL_COMMANDS = ("pip install", "uv tool install")
MODEL_SOURCE = """
def classifier(images):
    return (images.mean((1, 2, 3)) > 0.5).long()
"""


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    monkeypatch.setattr("blackbox_audit.report.figures.PLOT_FUNCTIONS", [])  # Drawing is slow, and has its own tests.


def parse_make_arguments(line):
    """Return the value of ARGS in the make command `line`, or an empty string."""
    return "".join(re.findall(r'ARGS="(.*)"', line))


def list_audit_commands(launcher):
    """Return the overrides of each documented audit that selects `launcher`, which is "" for the default."""
    lines = find_commands("python -m src.main")
    lines += [f"+experiment=paper_tables {parse_make_arguments(line)}" for line in find_commands("make tables")]
    return [line for line in lines if "".join(re.findall(r"\+launcher=(\w+)", line)) == launcher]


def reduce_grid(line, *overrides):
    """Split `line`, and reduce each axis of paper_tables that it does not set to the values in `overrides`."""
    arguments = shlex.split(line)
    unset_overrides = [override for override in overrides if f" {override.partition('=')[0]}=" not in line]
    return arguments + unset_overrides if "paper_tables" in line else arguments


def test_every_command_has_a_test():
    prefixes = (
        "python -m src.main ",
        "python -m benchmarks.run",
        "blackbox-audit-report ",
        "blackbox-audit --config-dir ",
        "blackbox-audit +sweeper=optuna ",  # tests/cli/test_objective.py runs it
        "source .venv/bin/activate",
        "make ",
        *INSTALL_COMMANDS,
    )
    assert [line for line in list_commands() if not line.startswith(prefixes)] == []


@pytest.mark.parametrize("line", list_audit_commands(launcher=""))
def test_audit_command_runs(run_cli, monkeypatch, load_small_dataset, line):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(
        "blackbox_audit.data.selection._load_cached_standard_dataset", lambda name, root: load_small_dataset(name)
    )
    jobs, run = [], Job.run_and_store_audit
    monkeypatch.setattr(Job, "run_and_store_audit", lambda job, *configs: jobs.append(job) or run(job, *configs))
    arguments = reduce_grid(line, "defense=fd", "adversary=pure")
    assert (run_cli(*arguments) / "report.html").exists()
    expected_job_count = 2 if "-m" in arguments or line.endswith(("paper_tables", "pure,adaptive25")) else 1
    assert len({(job.output_directory / "results.csv").read_text() for job in jobs}) == expected_job_count


def test_joblib_command_runs(run_cli):
    (line,) = list_audit_commands(launcher="joblib")
    sweep_directory = run_cli(*reduce_grid(line, "dataset=fmnist_sample", "defense=fd", "adversary=pure"))
    assert [read_run(directory).table.defense[0] for directory in find_runs(sweep_directory)] == ["fd"]


def test_slurm_command_configures_the_launcher(run_cli, capsys):
    """Running it requires a cluster. tests/cli/test_sweep.py runs the same plugin's local launcher."""
    (line,) = list_audit_commands(launcher="slurm")
    run_cli("--cfg=hydra", *shlex.split(line))
    stdout = capsys.readouterr().out
    assert "SlurmLauncher" in stdout
    assert "partition: gpu" in stdout


def test_experiment_example_runs(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (experiment,) = extract_code_blocks(ROOT / "docs" / "running.md", "yaml")
    (tmp_path / "configs" / "experiment").mkdir(parents=True)
    (tmp_path / "configs" / "experiment" / "fd_mim.yaml").write_text(experiment)
    (line,) = find_commands("blackbox-audit --config-dir")
    config = read_run(run_cli("--config-dir", *shlex.split(line))).info["config"]
    assert (config["defense"]["high_step"], config["attack"]["methods"], config["eps"]) == (50, ["mim"], 0.1)


@pytest.mark.parametrize("line", find_commands("blackbox-audit-report"))
def test_report_command_rebuilds_the_tables(line, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    report_command.main([*shlex.split(line), "--output", str(tmp_path)])
    assert {path.name for path in tmp_path.glob("tables/leaderboard-*.md")} == {
        "leaderboard-cifar10.md",
        "leaderboard-fmnist.md",
    }


@pytest.mark.parametrize("line", find_commands("make"))
def test_make_target_expands_to_its_command(line):
    target, *variables = shlex.split(line)
    command = ["make", "--dry-run", "--no-print-directory", target, "VENV=.venv", "ARGS=", *variables]
    recipe = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]
    assert recipe.split() == f".venv/bin/{MAKE_RECIPES[target]} {parse_make_arguments(line)}".split()


def test_query_benchmark_command_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    labels = np.arange(400) % 2
    images = np.random.default_rng(0).integers(124, size=(400, 32, 32, 3)) + 64 + 4 * labels.reshape(-1, 1, 1, 1)
    images = images.astype(np.uint8)
    np.savez("cifar10.npz", x_train=images[:300], y_train=labels[:300], x_test=images[300:], y_test=labels[300:])
    (line,) = find_commands("make bench")
    arguments = shlex.split(parse_make_arguments(line))
    monkeypatch.setattr("sys.argv", ["run", *arguments, "--quick", "--hop-skip-jump-images", "0"])
    benchmark_command.main()
    # Every image is about 2/255 from the boundary.
    assert "| standard | 8 | - | 100.0% |" in capsys.readouterr().out


@pytest.mark.parametrize("line", find_commands("python -m benchmarks.run"))
def test_benchmark_command_selects_its_sections(line, monkeypatch):
    """The sections are mocked, because even --quick takes minutes."""
    sections = {name: Mock() for name in benchmark_command.SECTIONS}
    monkeypatch.setattr(benchmark_command, "SECTIONS", sections)
    monkeypatch.setattr(benchmark_command, "configure_trial_processes", Mock())
    monkeypatch.setattr(benchmark_command, "measure_peak_flops", Mock(return_value=1e9))
    monkeypatch.setattr("sys.argv", ["run", *shlex.split(line)])
    benchmark_command.main()
    expected_names = set(line.partition("--")[0].split()) or set(sections)
    assert {name for name, section in sections.items() if section.called} == expected_names


@pytest.mark.parametrize("line", [line for prefix in INSTALL_COMMANDS for line in find_commands(prefix)])
def test_install_command_names_this_project_and_its_python(line):
    """Installing requires a package index. tests/cli/test_wheel.py builds and runs the package."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    *options, requirement = shlex.split(line)
    assert requirement in (".", *extras["tune"])
    assert options in ([], ["--python", (ROOT / ".python-version").read_text().strip()])
