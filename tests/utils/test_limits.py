"""Memory and threads follow the process's limits. The cgroups are made-up trees in a temporary folder."""

import os
import resource

import proclimits
import psutil
import pytest
import torch
from support import model_pair

import kvfold
from kvfold.utils.devices.host import free_memory, total_memory, usable_cores, usable_cpus
from kvfold.utils.devices.threads import follow_cpu_limit, set_threads

MIB = 1 << 20
CORES = 64


@pytest.fixture(params=["v1", "v2"])
def cgroups(request, tmp_path, monkeypatch):
    """Puts the process in the cgroup /pod/container of a machine with 64 cores, and gives a way to limit each level."""
    is_v2, root = request.param == "v2", tmp_path / "cgroup"
    files = {
        "_PROC_SELF_CGROUP": "0::/pod/container\n" if is_v2 else "4:memory,cpu:/pod/container\n",
        "_PROC_SELF_MOUNTINFO": f"40 36 0:36 / {root} rw - "
        + ("cgroup2 cgroup2 rw\n" if is_v2 else "cgroup cgroup rw,memory,cpu\n"),
        "_SYS_CPU_ONLINE": f"0-{CORES - 1}\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(CORES)), raising=False)

    def limit(level, *, mib=None, used_mib=0, cached_mib=0, cpus=None):
        used, cached, quota = used_mib * MIB, cached_mib * MIB, cpus and int(cpus * 100_000)
        v2 = {
            "cgroup.controllers": "cpu memory",
            "memory.max": mib * MIB if mib else "max",
            "memory.current": used,
            "memory.stat": f"inactive_file {cached}",
            "cpu.max": f"{quota or 'max'} 100000",
        }
        v1 = {
            "memory.limit_in_bytes": mib * MIB if mib else 9223372036854771712,
            "memory.usage_in_bytes": used,
            "memory.stat": f"total_inactive_file {cached}",
            "cpu.cfs_quota_us": quota or -1,
            "cpu.cfs_period_us": 100_000,
        }
        (root / level).mkdir(parents=True, exist_ok=True)
        for name, value in (v2 if is_v2 else v1).items():
            (root / level / name).write_text(f"{value}\n")

    for level in ("", "pod", "pod/container"):
        limit(level)
    proclimits.clear_cache()
    yield limit
    proclimits.clear_cache()


def test_free_memory_is_what_the_tightest_cgroup_has_left(cgroups):
    assert total_memory() == psutil.virtual_memory().total
    cgroups("pod/container", mib=4096, used_mib=3584)
    assert (free_memory("cpu"), total_memory()) == (512 * MIB, 4096 * MIB)
    cgroups("pod/container", mib=4096, used_mib=3584, cached_mib=200)
    assert free_memory("cpu") == 712 * MIB
    cgroups("pod", mib=6144, used_mib=6000)  # a neighbour has taken the rest
    assert free_memory("cpu") == 144 * MIB
    cgroups("pod", mib=6144, used_mib=6200)
    assert free_memory("cpu") == 0


def test_an_engine_sizes_its_pool_by_what_is_left(cgroups):
    cgroups("pod", mib=4096, used_mib=3584)
    with kvfold.Engine(model_pair("llama")[0]) as engine:
        assert 0 < engine.stats().kv_memory <= 512 * MIB


@pytest.mark.parametrize(("kind", "usage"), [(resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")])
def test_free_memory_follows_ulimit(kind, usage):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), usage) + 300 * MIB, before[1]))
    try:
        free = free_memory("cpu")
        torch.empty(free - 20 * MIB, dtype=torch.uint8)
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(free + 100 * MIB, dtype=torch.uint8)
    finally:
        resource.setrlimit(kind, before)


def test_usable_cpus_follow_nested_quotas_and_affinity(cgroups, monkeypatch):
    assert usable_cpus() == CORES
    cgroups("pod/container", cpus=8)
    assert usable_cpus() == 8
    cgroups("pod", cpus=3.5)
    assert usable_cpus() == 3
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    assert usable_cpus() == 2
    cgroups("pod", cpus=0.25)
    assert usable_cpus() == 1


@pytest.fixture
def threads(cgroups, tmp_path, monkeypatch):
    """Pairs CPUs n and n + 32 into cores, and stands in for PyTorch's thread count, which is the list's last entry."""
    for cpu in range(CORES):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 32},{cpu % 32 + 32}\n")
    monkeypatch.setattr("kvfold.utils.devices.host._CPU_DIRECTORY", tmp_path)
    counts = [CORES]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: CORES if logical else CORES // 2)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    follow_cpu_limit.cache_clear()
    return counts


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"),
    [(range(CORES), None, 32), (range(8), None, 8), ([0, 1, 2, 32, 33], None, 3), (range(CORES), 12.5, 12)],
)
def test_the_default_is_the_physical_cores_that_may_be_used(cgroups, threads, monkeypatch, allowed, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    cgroups("pod", cpus=quota)
    set_threads(None)
    assert usable_cores() == threads[-1] == cores


def test_without_a_topology_each_cpu_is_a_core(cgroups, tmp_path, monkeypatch):
    monkeypatch.setattr("kvfold.utils.devices.host._CPU_DIRECTORY", tmp_path)
    assert usable_cores() == CORES


def test_a_chosen_count_is_checked_and_kept(threads):
    for count in (0, -1, 1025, 2.0, True, "4"):
        with pytest.raises(kvfold.InputError, match="whole number from 1 to 1024"):
            set_threads(count)
    set_threads(CORES)
    follow_cpu_limit()
    assert threads[-1] == CORES
    with pytest.warns(kvfold.SlowKernelWarning, match="only 64 CPUs"):
        set_threads(65)
    assert threads[-1] == 65


@pytest.mark.parametrize(
    ("before", "variable", "after"),
    [(CORES, None, 3), (CORES // 2, None, 3), (2, None, 2), (7, None, 7), (CORES, "OMP_NUM_THREADS", CORES)],
)
def test_a_quota_lowers_the_default_threads_and_not_chosen_ones(cgroups, threads, before, variable, after, monkeypatch):
    threads.append(before)
    if variable:
        monkeypatch.setenv(variable, str(before))
    cgroups("pod", cpus=3)
    follow_cpu_limit()
    assert threads[-1] == after
    threads.append(CORES)  # the program's own later call
    follow_cpu_limit()
    assert threads[-1] == CORES
