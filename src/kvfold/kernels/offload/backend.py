"""The next tier of one pool: files, pinned RAM before them on an accelerator, or workers."""

import os
from pathlib import Path

import torch

from kvfold.kernels.offload.worker_pool import WorkerPool
from kvfold.paging.offload_segment import Backing, Block, HostMemory, OffloadSegment
from kvfold.paging.spill_file import CheckedFile
from kvfold.utils.devices.host import total_memory
from kvfold.utils.sizes import parse_size

_FIRST_FILE_BLOCKS = 1 << 14
_MOST_BLOCKS = 1 << 20  # that a page id has room for
_HOST_SEGMENT_BYTES = 64 << 20


def host_bytes_for(device: torch.device) -> int:
    """Return how much pinned RAM is filled before pages go to files."""
    if device.type == "cpu":
        return 0
    if size := os.environ.get("KVFOLD_HOST_BYTES", "").strip():
        return 0 if size == "0" else parse_size(size, "KVFOLD_HOST_BYTES")
    return total_memory() // 4


class OffloadBackend:
    """Opens nothing until a page is spilled. With a `worker_kernel`, the files belong to workers."""

    def __init__(self, directories: list[Path], device: torch.device, worker_kernel: str | None) -> None:
        self._directories, self._device = directories, device
        self.worker_pool = WorkerPool(directories, worker_kernel) if worker_kernel else None
        self.shards, self.is_fetched = len(directories), not self.worker_pool
        self.host_bytes = host_bytes_for(device) if directories and not self.worker_pool else 0
        self._host_bytes_taken = 0
        self._file_blocks: dict[Block, int] = {}

    def open_segment(self, block: Block) -> OffloadSegment:
        backing: Backing | HostMemory
        # Segments grow, since a page id has room for few of them. PyTorch pins powers of two.
        size = max(_HOST_SEGMENT_BYTES, 1 << self._host_bytes_taken.bit_length() >> 4)
        if count := min(min(self.host_bytes - self._host_bytes_taken, size) // block.nbytes, _MOST_BLOCKS):
            backing = HostMemory(count * block.nbytes, self._device)
            self._host_bytes_taken += count * block.nbytes
        else:
            count = self._file_blocks.get(block, _FIRST_FILE_BLOCKS)
            shape, shard = (count, block.nbytes, block.records), block.shard
            backing = (
                self.worker_pool.open(shard, *shape)
                if self.worker_pool
                else CheckedFile(self._directories[shard], *shape)
            )
            self._file_blocks[block] = min(4 * count, _MOST_BLOCKS)
        return OffloadSegment(backing, block, count, self._device)
