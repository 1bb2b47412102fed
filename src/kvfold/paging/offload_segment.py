"""Offloaded pages. A page of keys and the page of their values lie together, in one block of a segment."""

import weakref
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import PageFormat
from kvfold.paging.slab import Slab
from kvfold.utils.devices import copies
from kvfold.utils.devices.copies import download, upload


class Backing(Protocol):
    """Storage in the next tier. Every method raises `SpillError` if the storage fails."""

    place: str
    """Either "file" or "worker"."""

    def read(self, offsets: Indices, size: int) -> NDArray[np.uint8]:
        """Return uint8 [offsets, size]."""

    def write(self, offsets: Indices, rows: NDArray[np.uint8]) -> None: ...

    def check(self) -> None:
        """Raises if anything that was written is known to be lost."""


class HostMemory:
    """The tier after a GPU: pinned RAM, which the GPU's kernels can read by address."""

    place = "host"

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device, self.address = device, self._bytes.data_ptr()
        # PyTorch cannot tell that a queued kernel still reads it.
        weakref.finalize(self, lambda _: copies.synchronize(device), self._bytes).atexit = False

    def read(self, offsets: Indices, size: int) -> NDArray[np.uint8]:
        copies.finish(copies.copies_so_far(self._device))
        return np.lib.stride_tricks.sliding_window_view(self._bytes.numpy(), size)[offsets]

    def take(self, offsets: Indices, rows: Tensor) -> None:
        """Start to copy `rows` to these offsets on the copy stream, without waiting for it."""
        size = rows.shape[1]
        starts = np.flatnonzero(np.diff(offsets, prepend=-2 * size) != size).tolist()
        for begin, end in zip(starts, [*starts[1:], len(rows)], strict=False):
            run = rows[begin:end].flatten()
            copies.begin_download(run, self._bytes.narrow(0, int(offsets[begin]), len(run)))

    def check(self) -> None:
        pass


@dataclass(frozen=True)
class Block:
    """The layout of a page of keys and the page of their values in the next tier."""

    keys: PageFormat
    values: PageFormat
    by_token: bool
    """Whether each token's encoded key is followed by its value, instead of one page by the other."""
    shard: int = 0

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    @property
    def records(self) -> int:
        """How many parts of the block can be read separately."""
        return self.keys.tokens if self.by_token else 1

    @property
    def token_bytes(self) -> int:
        return self.nbytes // self.keys.tokens

    @property
    def values_offset(self) -> int:
        return self.keys.nbytes // (self.keys.tokens if self.by_token else 1)


class OffloadedSlab:
    """The key pages, or the value pages, of a segment's blocks. It is read like a `Slab`."""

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
        encoded = fetched.narrow(1, self.offset, page.nbytes // page.tokens)
        return encoded[on_device(which, self._device)].view(
            torch.int16 if page.is_packed else getattr(torch, page.kind)
        )

    def _fetch(self, offsets: Indices, size: int) -> Tensor:
        return upload(self.backing.read(offsets, size), self._device)


class OffloadSegment:
    """Room for `count` blocks. A slot is free once nothing refers to either of its pages."""

    def __init__(self, backing: Backing | HostMemory, block: Block, count: int, device: torch.device) -> None:
        self.backing, self.block = backing, block
        self.sides = [OffloadedSlab(backing, block, count, device, is_keys=is_keys) for is_keys in (True, False)]

    def claim(self, most: int) -> Indices:
        """Take up to `most` of the lowest free slots, which keeps the file short and neighbours together."""
        keys, values = self.sides
        within = keys.used + values.used + most
        slots = np.flatnonzero((keys.references[:within] | values.references[:within]) == 0)[:most]
        for slab in self.sides:
            slab.references[slots] = 1
            slab.used += len(slots)
        return slots

    def write(self, slots: Indices, keys: Tensor, values: Tensor) -> None:
        offsets, blocks = slots * self.block.nbytes, torch.cat([keys, values], dim=2).flatten(1)
        if isinstance(self.backing, HostMemory):
            self.backing.take(offsets, blocks)
        else:
            self.backing.write(offsets, download(blocks))
