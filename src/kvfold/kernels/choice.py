"""Chooses the kernel for a device."""

import functools
import os
import warnings

import torch

from kvfold.errors import InputError, SlowKernelWarning, suggest
from kvfold.kernels.plan import Kernel
from kvfold.kernels.reference import REFERENCE


def available_kernels(device: torch.device) -> list[Kernel]:
    """Fastest first."""
    return [*_cpu_kernels()[0], REFERENCE] if device.type == "cpu" else [REFERENCE]


def choose_kernel(device: torch.device) -> Kernel:
    """The one that `KVFOLD_KERNEL` names, or else the fastest, with a warning if that is slow."""
    kernels = available_kernels(device)
    wanted = os.environ.get("KVFOLD_KERNEL", "").strip().lower()
    if wanted in ("", "auto"):
        if device.type != "cpu":
            _warn_once(f"kvfold has no fused kernel for {device.type} devices, so it is on its slow reference path.")
        elif problem := _cpu_kernels()[1]:
            _warn_once(problem)
        return kernels[0]
    for kernel in kernels:
        if wanted in (kernel.name, *kernel.name.split("-")):
            return kernel
    raise InputError(
        f"KVFOLD_KERNEL names '{wanted}', which this installation cannot run on this {device.type} device. "
        + suggest(wanted, [kernel.name for kernel in kernels])
    )


@functools.cache
def _cpu_kernels() -> tuple[list[Kernel], str | None]:
    """The native kernels, and what is wrong with them, if anything."""
    try:
        from kvfold.kernels import cpu
    except ImportError as error:
        return [], (
            "kvfold is on its slow reference path, because its native kernel was not built or does not load. "
            f"Install GCC or Clang and Python's headers, then reinstall kvfold with --no-cache-dir. ({error})"
        )
    unthreaded = "kvfold's kernel was built without OpenMP, and is slow on one thread. Install libomp and reinstall."
    return cpu.kernels(), None if cpu.THREADED else unthreaded


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, SlowKernelWarning, stacklevel=2)
