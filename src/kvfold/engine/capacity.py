"""The size of an engine's pool when none is given."""

import torch

from kvfold.utils.devices.host import free_memory


def default_capacity(device: torch.device) -> int:
    # Other programs need the CPU's memory too, and finished caches will fill whatever the pool may take.
    return free_memory(str(device)) * (3 if device.type == "cuda" else 1) // 4
