"""The lifecycle of a sweep: validation before the first job, and one report after the last."""

import secrets
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from blackbox_audit.cli.command_line import format_command, get_program_name
from blackbox_audit.cli.directories import sanitize_path_component, validate_cache_directory
from blackbox_audit.cli.grid import compose_job_groups, is_grid_sweep, is_job_skipped
from blackbox_audit.cli.job_status import SweepManifest, format_failures, record_killed_jobs, write_manifest
from blackbox_audit.cli.launchers import catch_submitit_errors, format_joblib_error
from blackbox_audit.cli.messages import USER_ERRORS, exit_with_error
from blackbox_audit.config.dataset import DatasetConfig
from blackbox_audit.config.loading import resolve_config, validate_config
from blackbox_audit.config.schema import LoggerConfig
from blackbox_audit.errors import AuditError


@dataclass(frozen=True)
class Sweep:
    directory: Path
    manifest: SweepManifest
    logger_config: LoggerConfig
    is_grid: bool


class SweepCallback(Callback):
    # Class attributes, because Hydra does not expose the instance that it creates. report_on_exit resets them.
    active_sweep: ClassVar[Sweep | None] = None
    exit_stack: ClassVar[ExitStack] = ExitStack()

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra converts a callback's Exception to a warning and continues. SystemExit propagates.
        try:
            SweepCallback.active_sweep = sweep = _start_sweep(config)
        except USER_ERRORS as error:
            exit_with_error(error)
        if "submitit" in config.hydra.launcher._target_:
            record_failure = partial(record_killed_jobs, sweep.directory, sweep.manifest.group)
            self.exit_stack.enter_context(catch_submitit_errors(record_failure))


@contextmanager
def report_on_exit() -> Iterator[None]:
    """Write the report of a sweep that starts in the block. Hydra skips on_multirun_end if a job has failed."""
    try:
        with SweepCallback.exit_stack:
            yield
    except Exception as error:
        if sweep := SweepCallback.active_sweep:
            _report_failed_sweep(sweep, error)
        raise
    else:
        if sweep := SweepCallback.active_sweep:
            _write_sweep_report(sweep)
            _print_optimization_results(sweep)
    finally:
        SweepCallback.active_sweep = None


def _start_sweep(config: DictConfig) -> Sweep:
    is_grid = is_grid_sweep(config)
    # An optimizing sweeper selects its jobs as it runs, so only the base config is known here.
    job_groups = compose_job_groups(config) if is_grid else [(config, 1)]
    job_groups = [(job_config, group_size) for job_config, group_size in job_groups if not is_job_skipped(job_config)]
    if not job_groups:
        raise AuditError("The paper reports none of these defenses on these datasets. Add only_reported=false.")
    job_configs = [job_config for job_config, _ in job_groups]
    logger_config = validate_config(LoggerConfig, resolve_config(config.logger), ("logger",))
    for job_config in job_configs:
        validate_cache_directory(job_config)
    _validate_datasets(job_configs)

    directory = Path(config.hydra.sweep.dir).absolute()
    group = f"{sanitize_path_component(directory.name)}-{secrets.token_hex(3)}"
    manifest = SweepManifest(get_program_name(), format_command(sys.argv[1:]), group)
    write_manifest(manifest, directory)
    job_count = sum(group_size for _, group_size in job_groups)
    jobs_label = f"{job_count} {'job' if job_count == 1 else 'jobs'}" if is_grid else "Jobs"
    scale_names = " and ".join(dict.fromkeys(job_config.scale.name for job_config in job_configs))
    print(f"{jobs_label} at {scale_names} scale, into {directory}", file=sys.stderr)
    return Sweep(directory, manifest, logger_config, is_grid)


def _validate_datasets(job_configs: list[DictConfig]) -> None:
    """Load each dataset once, so that missing files stop the sweep and parallel jobs do not repeat a download."""
    dataset_configs = [
        validate_config(DatasetConfig, resolve_config(job_config.dataset), ("dataset",)) for job_config in job_configs
    ]
    from blackbox_audit.data.selection import load_dataset

    for dataset_config in dict.fromkeys(dataset_configs):
        if dataset_config.root:
            load_dataset(dataset_config)


def _report_failed_sweep(sweep: Sweep, error: Exception) -> None:
    """Write the report of the finished jobs, then raise AuditError if failed jobs account for `error`."""
    worker_failure = format_joblib_error(error) if isinstance(error, BrokenExecutor) else ""
    if worker_failure:
        record_killed_jobs(sweep.directory, sweep.manifest.group, worker_failure)
    _write_sweep_report(sweep)
    if failures := format_failures(sweep.directory, sweep.manifest.group) or worker_failure:
        raise AuditError(f"{failures}\nRerun the command to resume from the cached stages.") from error


def _write_sweep_report(sweep: Sweep) -> None:
    from blackbox_audit.cli.tracking import start_wandb_run
    from blackbox_audit.report.console import format_sweep_summary
    from blackbox_audit.report.write import write_report
    from blackbox_audit.results.stored import find_runs, read_run

    if runs := [read_run(run_directory) for run_directory in find_runs(sweep.directory)]:
        print(f"\n{format_sweep_summary(runs)}", flush=True)
        report_paths = write_report(runs, sweep.directory)
        run_config = {"command": sweep.manifest.command}
        with start_wandb_run(
            sweep.logger_config, sweep.directory, "summary", run_config, sweep.manifest.group
        ) as tracker:
            tracker.log_report(report_paths)
        print(f"\nResults and tables: {sweep.directory}\nReport: {report_paths[-1]}")


def _print_optimization_results(sweep: Sweep) -> None:
    """An optimizing sweeper writes its best trial to this file, and to Hydra's log, which is disabled."""
    path = sweep.directory / "optimization_results.yaml"
    if not sweep.is_grid and path.exists():
        print(f"\n{path}:\n{path.read_text(encoding='utf-8')}", end="")
