"""Pages in the next tier. A page of keys and the page of their values lie together, in one block of a shelf."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import PageFormat
from kvfold.paging.pinned import HostMemory
from kvfold.paging.slab import Slab
from kvfold.utils.devices.copies import download, upload


class Backing(Protocol):
    """Bytes in the next tier. Every method raises `SpillError` if they cannot be had."""

    place: str
    """ "file" or "worker"."""

    def read(self, offsets: Indices, size: int) -> NDArray[np.uint8]:
        """[offsets, size]"""

    def write(self, offsets: Indices, rows: NDArray[np.uint8]) -> None: ...

    def check(self) -> None:
        """Raises if anything that was written is known to be lost."""


@dataclass(frozen=True)
class Block:
    keys: PageFormat
    values: PageFormat
    by_token: bool
    """Each token's encoded key row and then its value row, instead of one page after the other."""
    shard: int = 0

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    @property
    def records(self) -> int:
        """How many parts of it can be read alone."""
        return self.keys.tokens if self.by_token else 1

    @property
    def token_bytes(self) -> int:
        return self.nbytes // self.keys.tokens

    @property
    def values_offset(self) -> int:
        return self.keys.nbytes // (self.keys.tokens if self.by_token else 1)


class OffloadedSlab:
    """One side of a shelf's blocks. It is read like a `Slab`."""

    def __init__(
        self, backing: Backing | HostMemory, block: Block, count: int, device: torch.device, *, is_keys: bool
    ) -> None:
        self.backing, self.block, self._device = backing, block, device
        self.page = block.keys if is_keys else block.values
        self.offset = 0 if is_keys else block.values_offset
        self.references = np.zeros(count, np.int32)
        self.used = 0

    def contents(self, slots: Indices) -> Tensor:
        if not self.block.by_token:
            return self._fetch(slots.astype(np.int64) * self.block.nbytes + self.offset, self.page.nbytes)
        owners, rows = np.divmod(np.arange(len(slots) * self.page.tokens), self.page.tokens)
        data = torch.empty(len(slots), self.page.nbytes, dtype=torch.uint8, device=self._device)
        Slab(self.page, len(slots), self._device, data).write(owners, rows, self.read(slots[owners], rows))
        return data

    def read(self, slots: Indices, rows: Indices) -> Tensor:
        page, block = self.page, self.block
        if not block.by_token:
            distinct, which = np.unique(slots, return_inverse=True)
            return Slab(page, len(distinct), self._device, self.contents(distinct)).read(which, rows)
        # Whole records, so that neighbours are one read.
        records, which = np.unique(slots.astype(np.int64) * page.tokens + rows, return_inverse=True)
        fetched = self._fetch(records * block.token_bytes, block.token_bytes)
        own = fetched.narrow(1, self.offset, page.nbytes // page.tokens)
        return own[on_device(which, self._device)].view(torch.int16 if page.is_packed else getattr(torch, page.kind))

    def _fetch(self, offsets: Indices, size: int) -> Tensor:
        return upload(self.backing.read(offsets, size), self._device)


class OffloadSegment:
    """Room for `count` blocks. A slot is free once nothing refers to either of its pages."""

    def __init__(self, backing: Backing | HostMemory, block: Block, count: int, device: torch.device) -> None:
        self.backing, self.block = backing, block
        self.sides = [OffloadedSlab(backing, block, count, device, is_keys=is_keys) for is_keys in (True, False)]

    def claim(self, most: int) -> Indices:
        """The lowest free slots, which keep a file short and its neighbours together."""
        keys, values = self.sides
        within = keys.used + values.used + most
        slots = np.flatnonzero((keys.references[:within] | values.references[:within]) == 0)[:most]
        for side in self.sides:
            side.references[slots] = 1
            side.used += len(slots)
        return slots

    def write(self, slots: Indices, keys: Tensor, values: Tensor) -> None:
        offsets, blocks = slots * self.block.nbytes, torch.cat([keys, values], dim=2).flatten(1)
        if isinstance(self.backing, HostMemory):
            self.backing.take(offsets, blocks)
        else:
            self.backing.write(offsets, download(blocks))
