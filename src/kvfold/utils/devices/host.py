"""Device names, and the memory and cores that this process may use. Only a query about a GPU imports torch."""

import os
import re
import resource
from pathlib import Path

import proclimits
import psutil

from kvfold.utils.errors import InputError

_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def checked_device(name: object) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", wanted := str(name).strip().lower()):
        raise InputError(f"The device must be cpu, cuda, cuda:N or auto, not {name!r}.")
    return wanted


def free_memory(device: str) -> int:
    """Return how many more bytes this process can take, within the machine, its cgroups and its `ulimit`."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.mem_get_info(torch.device(device))[0]
    sizes = [psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())]
    return max(min(sizes), 0)


def total_memory() -> int:
    """Return the machine's RAM, or the tightest limit on this process if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def _memory_limits() -> list[tuple[int, int]]:
    """Return each limit on this process's memory, with the bytes that already count against it."""
    usage, budget = psutil.Process().memory_info(), proclimits.get_memory_budget()
    limits = [(budget.limit, budget.used)] if budget else []
    for kind, used in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, getattr(usage, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append((limit, used))
    return limits


def usable_cpus() -> int:
    """Return how many hardware threads this process can keep busy, within its affinity and its cgroups' quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down, because threads that wait for each other all stall when one of them is throttled.
    return max(int(min(allowed, proclimits.get_cpu_limit() or allowed)), 1)


def physical_cores() -> int:
    """Return how many cores the CPUs in this process's affinity belong to."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len({(_CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    except OSError:  # some sandboxes show no topology
        return len(allowed)


def usable_cores() -> int:
    """As `usable_cpus`, counting each physical core once. A core's second hardware thread adds no vector unit."""
    return min(usable_cpus(), physical_cores())
