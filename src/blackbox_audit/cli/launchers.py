"""Handling of launcher workers that terminate abnormally, for example through the out-of-memory killer."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from hydra.core.utils import JobReturn, JobStatus

from blackbox_audit.errors import AuditError


def format_joblib_error(error: BrokenExecutor) -> str:
    details = " ".join(str(error).split("Detailed tracebacks")[0].split())
    return f"A joblib worker terminated, which stopped the running jobs. {details}"


@contextmanager
def catch_submitit_errors(record_failure: Callable[[str, str], None]) -> Iterator[None]:
    """Convert a submitit job without a result to a failed Hydra job, and call `record_failure(cause, job_id)`.

    Hydra's launcher would raise at the first such job, without waiting for the remaining ones.
    """
    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    get_results = Job.results

    def get_results_or_failure(job: Job[Any]) -> list[Any]:
        try:
            return get_results(job)
        except UncompletedJobError:
            cause = f"Job {job.job_id} ended without a result, in state {job.state}. Its log is {job.paths.stderr}"
            record_failure(cause, job.job_id)
            job_return = JobReturn(overrides=[], status=JobStatus.FAILED)
            job_return.return_value = AuditError(cause)
            return [job_return]

    with patch.object(Job, "results", get_results_or_failure):
        yield
