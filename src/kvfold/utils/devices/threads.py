"""Keeps PyTorch's threads, on which our kernels and thread pools also run, within the process's CPU limit."""

import functools
import os

import psutil
import torch

from kvfold.utils.devices.host import usable_cpus


@functools.cache
def follow_cpu_limit() -> None:
    """Lower PyTorch's default thread count, which ignores CPU quotas, to the usable cores. Acts once in a process.

    A count that the user has chosen is kept. PyTorch does not record that, so any count but its default is taken as
    chosen.
    """
    threads, limit = torch.get_num_threads(), usable_cpus()
    if threads <= limit or os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    defaults = {psutil.cpu_count(), psutil.cpu_count(logical=False)}
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
        defaults |= {allowed, allowed // 2}  # the second, where each core has two hardware threads
    if threads in defaults:
        torch.set_num_threads(limit)
