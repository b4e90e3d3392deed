import sys

import psutil
import pytest
import torch

from blackbox_audit import AuditError, audit
from blackbox_audit.pipeline import memory
from blackbox_audit.pipeline.preparation import prepare_audit

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Requires cgroups and prlimit.")


def test_oversized_run_raises_before_any_query():
    images = torch.zeros(600, 3, 224, 224, dtype=torch.uint8)
    with pytest.raises(AuditError, match=r"requires about [\d.]+ GB of memory"):
        audit(print, images, images[:2] + 1, [0, 1], eps=0.1, adversary="adaptive", overrides={"adversary.rounds": 12})


@pytest.mark.parametrize(("adversary", "bytes_per_element"), [("strong", 1), ("adaptive", 4)])
def test_queries_are_counted_in_their_dtype(build_config, load_small_dataset, adversary, bytes_per_element):
    def estimate_memory(max_queries):
        config = build_config({"max_queries": max_queries}, adversary=adversary, attack="fgsm")
        return prepare_audit(config, load_small_dataset("fmnist"), [], None, None).memory_bytes

    assert estimate_memory(41) - estimate_memory(40) == 2 * bytes_per_element * 28 * 28


@linux_only
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000000000\n"}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0/memory.max": "max\n", "slurm/job_7/memory.max": "1000000000"}),
        ("5:cpu,cpuacct:/other\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000000000\n"}),
        (
            "4:memory:/job_7\n0::/",
            {"memory/job_7/memory.limit_in_bytes": "1000000000", "memory/memory.limit_in_bytes": "9223372036854771712"},
        ),
    ],
    ids=["v2 container", "v2 ancestor", "v1 container", "v1 job"],
)
def test_cgroup_limit_applies(tmp_path, monkeypatch, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    with pytest.raises(AuditError, match=r"the cgroup limit in .* is 1\.0 GB"):
        memory.validate_memory(0, 0, CPU)


@linux_only
@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_soft_resource_limit_applies(monkeypatch, name):
    limits, infinite_limit = {getattr(psutil, name): 10**9}, psutil.RLIM_INFINITY
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda process, key: (limits.get(key, infinite_limit), infinite_limit)
    )
    assert memory.get_host_memory_limit() == (10**9, f"the resource limit {name}")


@pytest.mark.parametrize(
    "variables", [{"SLURM_MEM_PER_NODE": "1024"}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}]
)
def test_slurm_allocation_applies(monkeypatch, variables):
    for name, value in {"SLURM_MEM_PER_NODE": "0", **variables}.items():
        monkeypatch.setenv(name, value)
    assert memory.get_host_memory_limit() == (2**30, "the Slurm allocation")


def test_gpu_limit_is_free_memory_plus_the_allocator_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0.3e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0.5e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0.2e9)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    with pytest.raises(AuditError, match=r"0\.7 GB of GPU memory, and the memory available on cuda:0 is 0\.6 GB"):
        memory.validate_memory(0, 0.1e9, torch.device("cuda:0"))


@pytest.mark.cuda
def test_gpu_limit_decreases_after_an_allocation():
    device = torch.device("cuda:0")
    initial_bytes = memory.get_gpu_memory_limit(device).byte_count
    tensor = torch.empty(2**30, dtype=torch.uint8, device=device)
    assert memory.get_gpu_memory_limit(device).byte_count <= initial_bytes - 0.9 * tensor.nbytes
