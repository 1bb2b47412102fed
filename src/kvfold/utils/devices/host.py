"""Device names, and the memory and cores that this process may use. Only a query about a GPU imports torch."""

import os
import re
import resource

import proclimits
import psutil

from kvfold.utils.errors import InputError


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
    """Return how many cores this process can keep busy, within its affinity and the CPU quotas of its cgroups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down, because threads that wait for each other all stall when one of them is throttled.
    return max(int(min(allowed, proclimits.get_cpu_limit() or allowed)), 1)
