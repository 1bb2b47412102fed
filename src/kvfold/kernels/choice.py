"""Chooses the attention backend for a device."""

import functools
import os
import warnings

import torch

from kvfold.kernels.backend import AttentionBackend
from kvfold.kernels.reference import REFERENCE
from kvfold.paging.layout import Layouts
from kvfold.utils.devices.choice import missing_triton
from kvfold.utils.devices.threads import follow_cpu_limit
from kvfold.utils.errors import InputError, SlowKernelWarning, suggest


def available_backends(device: torch.device) -> list[AttentionBackend]:
    """Return the backends that can run on this device, fastest first."""
    return [*_fused_backends(device)[0], REFERENCE]


def choose_backend(device: torch.device) -> AttentionBackend:
    """Return the backend that `KVFOLD_KERNEL` names, or else the fastest, with a warning if that is slow."""
    follow_cpu_limit()
    backends = available_backends(device)
    wanted = os.environ.get("KVFOLD_KERNEL", "").strip().lower()
    if wanted in ("", "auto"):
        if problem := _fused_backends(device)[1]:
            _warn_once(problem)
        return backends[0]
    if wanted == "triton":
        if obstacle := _triton_obstacle(device):
            raise InputError(f"KVFOLD_KERNEL names 'triton', and {obstacle}")
        return _triton()
    for backend in backends:
        if wanted in (backend.name, *backend.name.split("-")):
            return backend
    raise InputError(
        f"KVFOLD_KERNEL names '{wanted}', which this installation cannot run on this {device.type} device. "
        + suggest(wanted, [backend.name for backend in backends])
    )


def backend_for(
    preferred: AttentionBackend, layouts: Layouts, recipe: object, *, is_sparse: bool = False
) -> AttentionBackend:
    """Return `preferred`, or the reference backend with a warning if `preferred` cannot run this recipe."""
    if is_sparse and not preferred.is_sparse:
        _warn_once(f"The {preferred.name} kernel has no sparse attention, so {recipe} is on the slow reference path.")
        return REFERENCE
    if preferred.reads(layouts):
        return preferred
    _warn_once(
        f"The {preferred.name} kernel cannot read this model's pages under {recipe}, so kvfold is on its slow "
        "reference path. It reads exact, f16, q8, q4, q2 and kivi, in heads of up to 512 channels."
    )
    return REFERENCE


def _fused_backends(device: torch.device) -> tuple[list[AttentionBackend], str | None]:
    if device.type == "cpu":
        return _cpu_kernels()
    if device.type != "cuda":
        return [], f"kvfold has no fused kernel for {device.type} devices, so it is on its slow reference path."
    if obstacle := _triton_obstacle(device):
        return [], f"kvfold is on its slow reference path, because {obstacle}"
    return [_triton()], None


def _triton_obstacle(device: torch.device) -> str | None:
    if cause := missing_triton():
        return cause
    if device.type != "cuda":
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and device.type == "cpu"
        return None if is_interpreted else "the model is not on a GPU. On a CPU, Triton needs TRITON_INTERPRET=1."
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "its Triton kernels need an NVIDIA GPU of the Ampere generation or later."
    return None


def _triton() -> AttentionBackend:
    from kvfold.kernels.gpu.backend import TRITON

    return TRITON


@functools.cache
def _cpu_kernels() -> tuple[list[AttentionBackend], str | None]:
    """Return the native backends, and a warning's text if they are missing or slow."""
    try:
        from kvfold.kernels import cpu
    except ImportError as error:
        return [], (
            f"kvfold is on its slow reference path, because its native kernel does not load ({error}). "
            "If the OpenMP runtime is missing, install libgomp1. Otherwise reinstall kvfold with --no-cache-dir."
        )
    unthreaded = "kvfold's kernel was built without OpenMP, and is slow on one thread. Install libomp and reinstall."
    return cpu.kernels(), None if cpu.THREADED else unthreaded


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, SlowKernelWarning, stacklevel=2)
