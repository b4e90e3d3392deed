"""The estimate of a run's peak memory, and the limits that apply to the process."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from blackbox_audit.errors import AuditError

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_HOST_OVERHEAD_BYTES = 1.8e9  # the libraries, a network and a batch
_GPU_OVERHEAD_BYTES = 0.5e9  # a network and a batch


class MemoryLimit(NamedTuple):
    byte_count: float
    source: str


def validate_memory(dataset_bytes: int, generated_bytes: float, device: torch.device) -> float:
    """Return the estimated peak host memory in bytes, excluding the defense's. Raise if the run exceeds a limit.

    `generated_bytes` is the size of all query images and adversarial examples.
    """
    # Each is stored twice: the dataset before and after selection, a set during appends, an example and its original.
    host_bytes = _HOST_OVERHEAD_BYTES + 2 * (dataset_bytes + generated_bytes)
    _validate_limit(host_bytes, get_host_memory_limit(), "memory")
    if device.type != "cpu":
        gpu_bytes = _GPU_OVERHEAD_BYTES + dataset_bytes + 2 * generated_bytes
        _validate_limit(gpu_bytes, get_gpu_memory_limit(device), "GPU memory")
    return host_bytes


def _validate_limit(required_bytes: float, limit: MemoryLimit, memory_type: str) -> None:
    if required_bytes > limit.byte_count:
        raise AuditError(
            f"This run requires about {required_bytes / 1e9:.1f} GB of {memory_type}, and {limit.source} is "
            f"{limit.byte_count / 1e9:.1f} GB. Lower max_queries, adversary.images or attack.images."
        )


def get_host_memory_limit() -> MemoryLimit:
    limits = [MemoryLimit(psutil.virtual_memory().total, "the machine's memory"), *_iterate_slurm_limits()]
    if sys.platform == "linux":
        limits += [*_iterate_cgroup_limits(), *_iterate_resource_limits()]
    return min(limits)


def get_gpu_memory_limit(device: torch.device) -> MemoryLimit:
    if device.type == "mps":
        return MemoryLimit(torch.mps.recommended_max_memory(), "the recommended maximum for mps")
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    process_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction(device)
    return MemoryLimit(min(free_bytes + reusable_bytes, process_bytes), f"the memory available on {device}")


def _iterate_cgroup_limits() -> Iterator[MemoryLimit]:
    """Yield the limits of the process's cgroup (v1 or v2) and of its ancestors, where Slurm sets a job's limit."""
    for line in _read_optional_file(CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        # A container mounts its own cgroup as the root, so the deeper directories may not exist.
        for ancestor in (group_path, *group_path.parents):
            path = CGROUP_ROOT / controllers / ancestor / file_name
            if (text := _read_optional_file(path).strip()).isdecimal():  # "max" means unlimited
                yield MemoryLimit(int(text), f"the cgroup limit in {path}")


def _iterate_resource_limits() -> Iterator[MemoryLimit]:
    for name in ("RLIMIT_AS", "RLIMIT_DATA"):
        soft_limit, _ = psutil.Process().rlimit(getattr(psutil, name))
        if soft_limit != psutil.RLIM_INFINITY:
            yield MemoryLimit(soft_limit, f"the resource limit {name}")


def _iterate_slurm_limits() -> Iterator[MemoryLimit]:
    """Yield the job's allocation, which Slurm may enforce without cgroups. Its unit is MiB, and 0 means unlimited."""
    per_node, per_cpu, cpu_count = (
        int(text) if (text := os.getenv(name, "")).isdecimal() else 0
        for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpu_count:
        yield MemoryLimit(mebibytes * 2**20, "the Slurm allocation")


def _read_optional_file(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
