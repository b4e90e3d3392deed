"""Run the jobs of the study that are not published yet, or publish the finished ones. See docs/results.md."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from omegaconf import OmegaConf

from blackbox_audit.config.loading import compose_config, list_group_options
from blackbox_audit.report.write import write_report
from blackbox_audit.results.stored import find_runs, read_run

ROOT = Path(__file__).parents[1]
# Every device supports float32.
CONDITIONS = {"scale": "laptop", "protocol": "paper", "precision": "float32"}
ATTACK_BY_REPORT = {"grid": "all", "standard": "standard", "seeds": "all"}


class Job(NamedTuple):
    report: str
    dataset: str
    adversary: str
    seed: int
    defense: str


def list_jobs() -> list[Job]:
    """The seeds start at 1, because the strong adversary was tuned on seed 0."""
    jobs, adversaries = [], _list_axis_values("adversary")
    for dataset in _list_axis_values("dataset"):
        defenses = list_reported_defenses(dataset)
        jobs += [Job("standard", dataset, "strong", 1, defense) for defense in defenses]
        jobs += [Job("grid", dataset, adversary, 1, name) for adversary, name in product(adversaries, defenses)]
    return jobs + [Job("seeds", "fmnist", "adaptive", seed, "buzz2") for seed in (1, 2, 3)]


def list_reported_defenses(dataset: str) -> list[str]:
    """Return the defense variants in the paper's tables for `dataset`."""
    names = _list_axis_values("defense")
    return [name for name in names if dataset in compose_config({"defense": name}, {}).defense.reported_on]


def find_finished_jobs(directory: Path) -> dict[Job, Path]:
    """Map each job to its run below `directory`. A run under other CONDITIONS, such as a trial, is omitted."""
    return dict(entry for report in ATTACK_BY_REPORT for entry in _iterate_finished_jobs(directory, report))


def build_sweep_overrides(jobs: Sequence[Job], output_directory: Path) -> list[list[str]]:
    """Return the overrides of one sweep over the defenses for each table that `jobs` belong to."""
    defenses_by_table = defaultdict(list)
    for job in jobs:
        defenses_by_table[job._replace(defense="")].append(job.defense)
    return [
        [
            f"dataset={table.dataset}",
            f"defense={','.join(defenses)}",
            f"adversary={table.adversary}",
            f"attack={ATTACK_BY_REPORT[table.report]}",
            f"seed={table.seed}",
            f"precision={CONDITIONS['precision']}",
            f"hydra.sweep.dir={json.dumps(str(output_directory / table.report), ensure_ascii=False)}",
        ]
        for table, defenses in defenses_by_table.items()
    ]


def publish_runs(output_directory: Path, published_directory: Path) -> None:
    """Copy results.csv and run.json of each finished job, in place of that job's published run."""
    published_runs = find_finished_jobs(published_directory)
    for job, run_directory in find_finished_jobs(output_directory).items():
        destination = published_runs.get(job, published_directory / job.report / run_directory.name)
        destination.mkdir(parents=True, exist_ok=True)
        for name in "results.csv", "run.json":
            (destination / name).write_bytes((run_directory / name).read_bytes())


def redraw_linked_figures(published_directory: Path) -> None:
    text = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for report in ATTACK_BY_REPORT:
        if figures := set(re.findall(rf"results/{report}/(figures/[^)]+\.png)", text)):
            report_directory = published_directory / report
            with tempfile.TemporaryDirectory() as temporary_directory:
                write_report([read_run(path) for path in find_runs(report_directory)], Path(temporary_directory))
                (report_directory / "figures").mkdir(exist_ok=True)
                for figure in figures:
                    shutil.copyfile(Path(temporary_directory, figure), report_directory / figure)


def _list_axis_values(group: str) -> list[str]:
    """Return the options of `group` in the grid of +experiment=paper_tables."""
    expression = OmegaConf.load(ROOT / "conf" / "experiment" / "paper_tables.yaml").hydra.sweeper.params[group]
    sweep = OverridesParser.create().parse_override(f"{group}={expression}").value()
    return sweep.filter(list_group_options(group)) if isinstance(sweep, Glob) else sweep.list


def _iterate_finished_jobs(directory: Path, report: str) -> Iterator[tuple[Job, Path]]:
    for run_directory in find_runs(directory / report):
        row = read_run(run_directory).table.iloc[0]
        if all(row[column] == value for column, value in CONDITIONS.items()):
            adversary = row["adversary"] + (f"{100 * row['data_fraction']:.0f}" if row["data_fraction"] < 1 else "")
            yield Job(report, row["dataset"], adversary, int(row["seed"]), row["defense"]), run_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("run", "publish"))
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("published_directory", type=Path)
    parser.add_argument("overrides", nargs="*", help="added to each sweep, such as +launcher=joblib")
    arguments = parser.parse_args()
    if arguments.action == "publish":
        publish_runs(arguments.output_directory, arguments.published_directory)
        redraw_linked_figures(arguments.published_directory)
        return
    all_jobs, published_runs = list_jobs(), find_finished_jobs(arguments.published_directory)
    jobs = [job for job in all_jobs if job not in published_runs]
    print(f"{len(jobs)} of the study's {len(all_jobs)} jobs are not in {arguments.published_directory}.", flush=True)
    for overrides in build_sweep_overrides(jobs, arguments.output_directory.absolute()):
        command = [sys.executable, "-m", "src.main", "-m", *overrides, *arguments.overrides]
        if exit_status := subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(exit_status)


if __name__ == "__main__":
    main()
