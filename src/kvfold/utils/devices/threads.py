"""Chooses the number of PyTorch's threads, on which our kernels and thread pools also run."""

import functools
import os
import warnings

import psutil
import torch

from kvfold.utils.devices.host import physical_cores, usable_cores, usable_cpus
from kvfold.utils.errors import InputError, SlowKernelWarning

MOST_THREADS = 1024


def set_threads(count: int | None) -> None:
    """Compute on this many threads, whatever OMP_NUM_THREADS says. None leaves the choice to `follow_cpu_limit`.

    Call it before an engine starts: a thread that has already computed keeps its own count.
    """
    if count is not None and (type(count) is not int or not 1 <= count <= MOST_THREADS):
        raise InputError(f"The number of threads must be a whole number from 1 to {MOST_THREADS}, not {count!r}.")
    follow_cpu_limit()  # now, since later it could take the count for PyTorch's default
    if count is None:
        return
    if count > (cpus := usable_cpus()):
        message = f"{count} threads will wait for each other, which is slow: this process may use only {cpus} CPUs."
        warnings.warn(message, SlowKernelWarning, stacklevel=2)
    torch.set_num_threads(count)


@functools.cache
def follow_cpu_limit() -> None:
    """Lower PyTorch's default thread count to the physical cores that the process may use. Acts once in a process.

    A count that the user has chosen is kept. PyTorch does not record that, so any count but its default is taken as
    chosen.
    """
    threads, limit = torch.get_num_threads(), usable_cores()
    if threads <= limit or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    defaults = {psutil.cpu_count(), psutil.cpu_count(logical=False), physical_cores()}
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
        defaults |= {allowed, allowed // 2}  # the second, where each core has two hardware threads
    if threads in defaults:
        torch.set_num_threads(limit)
