"""The files through which a sweep and its jobs, which may run on other machines, exchange their status."""

import json
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from blackbox_audit.cli.messages import USER_ERRORS, format_error
from blackbox_audit.constants import ERROR_FILE

_MANIFEST_FILE = "sweep.json"
_RUNNING_FILE = ".running"  # The sweep's group, the job's overrides and its ID. Only a killed job leaves it.


@dataclass(frozen=True)
class SweepManifest:
    program: str
    command: str
    group: str  # Unique for each launch. It is also the W&B group.


def write_manifest(manifest: SweepManifest, sweep_directory: Path) -> None:
    sweep_directory.mkdir(parents=True, exist_ok=True)
    (sweep_directory / _MANIFEST_FILE).write_text(json.dumps(asdict(manifest)), encoding="utf-8")


def read_manifest(sweep_directory: Path) -> SweepManifest:
    return SweepManifest(**json.loads((sweep_directory / _MANIFEST_FILE).read_bytes()))


@contextmanager
def record_job_status(job_directory: Path, group: str, overrides: list[str], job_id: str) -> Iterator[None]:
    """Mark the job as running during the block. Afterwards print its duration, or record its exception."""
    start_time = time.monotonic()
    job_overrides = " ".join(overrides)
    running_path = job_directory / _RUNNING_FILE
    try:
        running_path.write_text(f"{group}\n{job_overrides}\n{job_id}", encoding="utf-8")
        yield
    except Exception as error:
        cause = format_error(error) if isinstance(error, USER_ERRORS) else traceback.format_exc()
        _record_failure(job_directory, group, job_overrides, cause)
        raise
    finally:
        with suppress(OSError):
            running_path.unlink()
    (job_directory / ERROR_FILE).unlink(missing_ok=True)
    if (job_directory / "run.json").exists():
        print(f"Finished in {time.monotonic() - start_time:.1f} s: {job_directory.name}", file=sys.stderr)


def record_killed_jobs(sweep_directory: Path, group: str, cause: str, job_id: str | None = None) -> None:
    """Record `cause` as the failure of job `job_id`, or of all jobs in `group` that are still marked as running."""
    for path, lines in _read_status_files(sweep_directory, _RUNNING_FILE, group):
        if job_id in (None, lines[-1]):
            _record_failure(path.parent, group, lines[1], cause)
            path.unlink()


def format_failures(sweep_directory: Path, group: str) -> str:
    """List the failed jobs in `group` by cause. Return an empty string if there are none."""
    overrides_by_cause = defaultdict(list)
    for _, lines in _read_status_files(sweep_directory, ERROR_FILE, group):
        overrides_by_cause[lines[-1]].append(f"    {lines[1]}")
    failure_count = sum(map(len, overrides_by_cause.values()))
    if not failure_count:
        return ""
    detail_lines = [line for cause, overrides in overrides_by_cause.items() for line in (cause, *overrides)]
    return "\n".join([f"{failure_count} {'job' if failure_count == 1 else 'jobs'} failed.", *detail_lines])


def _record_failure(job_directory: Path, group: str, job_overrides: str, cause: str) -> None:
    print(f"Failed: {job_directory.name}: {cause}", file=sys.stderr)
    with suppress(OSError):  # The disk may be full.
        (job_directory / ERROR_FILE).write_text(f"{group}\n{job_overrides}\n{cause}", encoding="utf-8")


def _read_status_files(sweep_directory: Path, file_name: str, group: str) -> Iterator[tuple[Path, list[str]]]:
    """Yield the path and the lines of each job's `file_name`, except those of earlier sweeps into the directory."""
    for path in sorted(sweep_directory.glob(f"*/{file_name}")):
        try:
            lines = path.read_text(encoding="utf-8").splitlines()
        except FileNotFoundError:  # The job finished after the directory was listed.
            continue
        if lines[:1] == [group]:
            yield path, lines
