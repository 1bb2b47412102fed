"""Says what a measurement was taken on."""

import platform
import re
from pathlib import Path

import torch
import transformers


def processor() -> str:
    try:
        named = re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        named = None
    return named[1] if named else platform.processor() or platform.machine()


def describe_machine(device: torch.device | None = None) -> str:
    gpu = f"{torch.cuda.get_device_name(device)}, " if device and device.type == "cuda" else ""
    return (
        f"{gpu}{processor()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
