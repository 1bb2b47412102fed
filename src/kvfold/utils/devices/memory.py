"""Running out of a GPU's memory. Unlike a CPU's, that raises an error which a program can go on from."""

import torch

from kvfold.utils.errors import CacheFullError

REMEDY = (
    "Set max_bytes (--max-bytes; in a server, lower --kv-memory), use a smaller recipe such as q4 or recall, "
    "or read prompts in smaller chunks."
)
_UNCHANGED = f"The GPU is out of memory. The cache holds what it did before this pass. {REMEDY}"


class DeviceFullError(CacheFullError, torch.OutOfMemoryError):
    def __init__(self, message: str = _UNCHANGED) -> None:
        super().__init__(message)


def has_room(device: torch.device, size: int) -> bool:
    """PyTorch keeps the trial's block for later allocations, so asking again is nearly free."""
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True
