"""Timed trials of the implementations that a benchmark compares."""

import math
import multiprocessing
import os
import pickle
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

MAX_REPEATED_TRIAL_SECONDS = 120
MIN_TRIAL_SECONDS = 0.5
BATCH_SIZES = {"cpu": (4, 8, 16, 32, 64, 128, 256), "cuda": (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)}
_BATCH_SIZE_CANDIDATE_COUNT = 5

_PROCESS_CONTEXT = multiprocessing.get_context("forkserver")


class _TrialTimeout(BaseException):
    """Not an Exception, so that a library's `except Exception` does not suppress it."""


@dataclass
class Implementation:
    """`run` and `warm_up` must be picklable. `run_trial` sets the fields after `batch_size`."""

    name: str
    device: torch.device
    run: Callable[[], Any]
    warm_up: Callable[[], Any]
    batch_size: int | None = None
    durations: list[float] = field(default_factory=list)
    exceeded_timeout: float | None = None
    result: Any = None
    peak_megabytes: float = 0.0
    has_equal_quality: bool = True

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.durations)

    def run_trial(self, timeout: float | None = None) -> None:
        timeout = timeout and max(timeout, 4 * MIN_TRIAL_SECONDS)
        measurement = _call_in_isolation(partial(_run_trial, self.run, self.warm_up, self.device, timeout), self.device)
        if measurement is None:
            self.exceeded_timeout = timeout
        else:
            seconds, self.result, self.peak_megabytes = measurement
            self.durations.append(seconds)


def configure_trial_processes(preloaded_modules: Iterable[str]) -> None:
    """Call before the first trial."""
    _PROCESS_CONTEXT.set_forkserver_preload(list(preloaded_modules))
    # By default glibc unmaps freed activations at each step. Every implementation gets the same higher thresholds.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 * 2**20), MALLOC_TRIM_THRESHOLD_=str(256 * 2**20))


def run_benchmark(
    candidate: Implementation,
    baselines: list[Implementation],
    repeat_count: int,
    has_equal_quality: Callable[[Any, Any], bool] = lambda baseline_result, candidate_result: True,
) -> Implementation | None:
    """Run each implementation once, then alternate `candidate` and the fastest baseline, and return that baseline.

    A baseline is eligible only if its result `has_equal_quality`. Its timeout is the time of the fastest eligible
    baseline or, while there is none, twice the time of the slowest baseline that finished.
    """
    candidate.run_trial()
    fastest_baseline = None
    for baseline in baselines:
        default_timeout = max(
            (2 * other_baseline.median_seconds for other_baseline in baselines if other_baseline.durations),
            default=None,
        )
        baseline.run_trial(fastest_baseline.median_seconds if fastest_baseline else default_timeout)
        if baseline.durations:
            baseline.has_equal_quality = has_equal_quality(baseline.result, candidate.result)
            best_seconds = fastest_baseline.median_seconds if fastest_baseline else math.inf
            if baseline.has_equal_quality and baseline.median_seconds < best_seconds:
                fastest_baseline = baseline
    for _ in range(repeat_count - 1):
        candidate.run_trial()
        if fastest_baseline and fastest_baseline.median_seconds < MAX_REPEATED_TRIAL_SECONDS:
            fastest_baseline.run_trial()
    return fastest_baseline


def find_best_batch_size(run: Callable[[int], object], image_count: int, device: torch.device) -> int:
    """The batch size at which `run(batch_size)`, a workload of `image_count` images, is fastest."""
    batch_sizes = sorted({min(size, image_count) for size in BATCH_SIZES[device.type]})[-_BATCH_SIZE_CANDIDATE_COUNT:]
    if len(batch_sizes) == 1:
        return batch_sizes[0]
    return _call_in_isolation(partial(_select_fastest_batch_size, run, batch_sizes, device), device)


def measure_seconds(function: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """The wall time of one call, including the work that it queues on `device`, and its result."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start_time = time.perf_counter()
    result = function()
    synchronize(device)
    return time.perf_counter() - start_time, result


def _select_fastest_batch_size(run: Callable[[int], object], batch_sizes: list[int], device: torch.device) -> int:
    return min(batch_sizes, key=lambda size: min(measure_seconds(partial(run, size), device)[0] for _ in range(2)))


def _call_in_isolation(function: Callable[[], Any], device: torch.device) -> Any:
    """Call a copy of `function`. On the CPU it runs in a new process, which isolates its peak resident memory."""
    # Plain pickle, because multiprocessing would move the tensors to shared memory.
    call = partial(_call_pickled_function, pickle.dumps(function), torch.get_num_threads())
    if device.type == "cuda":
        return pickle.loads(call())
    with ProcessPoolExecutor(1, _PROCESS_CONTEXT) as executor:
        return pickle.loads(executor.submit(call).result())


def _call_pickled_function(pickled_function: bytes, thread_count: int) -> bytes:
    torch.set_num_threads(thread_count)
    torch.manual_seed(0)
    return pickle.dumps(pickle.loads(pickled_function)())


def _run_trial(
    run: Callable[[], Any], warm_up: Callable[[], Any], device: torch.device, timeout: float | None
) -> tuple[float, Any, float] | None:
    """Seconds per call, the result, and the growth of peak memory in MB. None after `timeout` seconds."""
    _reset_peak_memory(device)
    initial_megabytes = _read_peak_megabytes(device)
    warm_up()
    durations: list[float] = []
    signal.signal(signal.SIGALRM, _raise_timeout)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout or 0)
        while sum(durations) < MIN_TRIAL_SECONDS:
            seconds, result = measure_seconds(run, device)
            durations.append(seconds)
    except _TrialTimeout:
        return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return statistics.mean(durations), result, _read_peak_megabytes(device) - initial_megabytes


def _raise_timeout(*_: object) -> None:
    raise _TrialTimeout


def _reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.


def _read_peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
