"""Resolves `--device` to a torch device."""

import os

import torch
from packaging.version import Version

from kvfold.utils.devices.host import checked_device
from kvfold.utils.devices.threads import follow_cpu_limit
from kvfold.utils.errors import InputError

NO_TRITON = "Triton is not installed. Install kvfold with its extra: kvfold[gpu]."
OLDEST_TRITON = "3.7"  # as in pyproject.toml


def missing_triton() -> str | None:
    """Say why the GPU kernels cannot be loaded, if they cannot. The Triton that PyTorch brings may be too old."""
    try:
        import triton
    except ImportError:
        return NO_TRITON
    if Version(triton.__version__).release < Version(OLDEST_TRITON).release:
        return (
            f"Triton {triton.__version__} is too old: kvfold needs {OLDEST_TRITON} or later. Install kvfold with its "
            "extra, kvfold[gpu], which also brings a PyTorch that goes with it."
        )
    return None


def choose_device(name: str, *, runs_kernels: bool = True) -> torch.device:
    wanted = checked_device(name)
    follow_cpu_limit()
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = (
            "PyTorch finds no GPU. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"this PyTorch ({torch.__version__}) is built without CUDA. Install one with it"
        )
        raise InputError(f"Cannot use --device {wanted}: {cause}, or leave the option out.")
    if (index := int(wanted.partition(":")[2] or 0)) >= (count := torch.cuda.device_count()):
        raise InputError(f"Cannot use --device {wanted}: the last GPU here is cuda:{count - 1}.")
    is_reference = os.environ.get("KVFOLD_KERNEL", "").strip().lower() == "reference"
    if runs_kernels and not is_reference and (problem := missing_triton()):
        raise InputError(f"Cannot use --device {wanted}: {problem}")
    return torch.device("cuda", index)
