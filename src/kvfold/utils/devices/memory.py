"""Handles a GPU running out of memory, which, unlike on a CPU, raises an error that a program can recover from."""

import torch

from kvfold.utils.errors import CacheFullError

REMEDY = (
    "Set max_bytes (--max-bytes; in a server, lower --kv-memory), use a smaller recipe such as q4 or recall, "
    "or prefill in smaller chunks."
)
_UNCHANGED = f"The GPU is out of memory. The cache holds what it did before this forward pass. {REMEDY}"


class DeviceFullError(CacheFullError, torch.OutOfMemoryError):
    def __init__(self, message: str = _UNCHANGED) -> None:
        super().__init__(message)


def has_room(device: torch.device, size: int) -> bool:
    """Return whether `size` bytes can be allocated. PyTorch caches the block, so asking again is nearly free."""
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True
