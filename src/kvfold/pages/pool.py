"""The page pool: reference-counted pages of any format, on one device."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvfold.pages import codec
from kvfold.pages.indexing import Indices, on_device, ranges
from kvfold.pages.layout import PageFormat
from kvfold.pages.slab import Slab

SLOT_BITS = 20
NO_PAGE = -1

_SLOT_MASK = (1 << SLOT_BITS) - 1
_FIRST_CPU_SLAB_BYTES = 16 << 20
_LEAST_RETURNED_BYTES = 256 << 10


class Pool:
    """A page id is `slab << SLOT_BITS | slot`. Pages never move, and a new page's contents are arbitrary.

    The pool grows a slab at a time and frees a slab with its last page. On a CPU it also returns the free pages of
    slabs that are still in use. Caches that share a pool may be used from different threads.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.slabs: list[Slab | None] = []
        self._lock = threading.Lock()
        self._released: deque[Indices] = deque()
        self._unreturned_bytes = 0

    @property
    def used_bytes(self) -> int:
        return sum(slab.used * slab.page.nbytes for slab in self.slabs if slab)

    def allocate(self, page: PageFormat, count: int) -> Indices:
        """New pages with one reference each. The lowest free ones go first, so that later slabs can drain."""
        with self._locked():
            free = sum(len(slab.references) - slab.used for slab in self.slabs if slab and slab.page == page)
            while free < count:
                free += self._grow(page, count - free)
            self._unreturned_bytes = max(0, self._unreturned_bytes - count * page.nbytes)
            found = [np.empty(0, np.int64)]
            for index, slab in enumerate(self.slabs):
                if count and slab and slab.page == page and slab.used < len(slab.references):
                    slots = np.flatnonzero(slab.references == 0)[:count]
                    slab.references[slots] = 1
                    slab.used += len(slots)
                    count -= len(slots)
                    found.append(index << SLOT_BITS | slots)
            return np.concatenate(found)

    def _grow(self, page: PageFormat, needed: int) -> int:
        held = sum(len(slab.references) for slab in self.slabs if slab and slab.page == page)
        # Room to spare is only address space on a CPU, but real memory on other devices.
        spare = max(3 * held, _FIRST_CPU_SLAB_BYTES // page.nbytes) if self.device.type == "cpu" else held // 8
        slab = Slab(page, min(max(needed, spare), 1 << SLOT_BITS), self.device)
        if None in self.slabs:
            self.slabs[self.slabs.index(None)] = slab
        else:
            self.slabs.append(slab)
        return len(slab.references)

    def share(self, pages: Indices) -> None:
        """Adds a reference for each time that a page is listed."""
        with self._locked():
            for slab, _, slots in self._by_slab(pages):
                np.add.at(slab.references, slots, np.int32(1))

    def release(self, pages: Indices) -> None:
        """Drops a reference for each time that a page is listed.

        It never waits, as the garbage collector may call it in the middle of another of the pool's methods.
        """
        self._released.append(pages)
        self._drain()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._drain()

    def _drain(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            try:
                if self._released:
                    self._drop(self._released.popleft())
            finally:
                self._lock.release()

    def _drop(self, pages: Indices) -> None:
        for slab, _, slots in self._by_slab(pages):
            np.subtract.at(slab.references, slots, np.int32(1))
            freed = slab.used - int(np.count_nonzero(slab.references))
            slab.used -= freed
            if slab.used:
                self._unreturned_bytes += freed * slab.page.nbytes
            else:
                self.slabs[self.slabs.index(slab)] = None
        if self._unreturned_bytes > max(_LEAST_RETURNED_BYTES, self.used_bytes // 8):
            self._unreturned_bytes = 0
            for slab in filter(None, self.slabs):
                slab.return_free_memory()

    def references(self, pages: Indices) -> Indices:
        counts = np.empty(len(pages), np.int32)
        for slab, where, slots in self._by_slab(pages):
            counts[where] = slab.references[slots]
        return counts

    def measure(self, pages: Indices) -> int:
        """The bytes of the distinct pages among these."""
        total = 0
        for slab, _, slots in self._by_slab(pages):
            total += int(np.count_nonzero(np.bincount(slots))) * slab.page.nbytes
        return total

    def copy(self, sources: Indices, targets: Indices) -> None:
        for source, where, source_slots in self._by_slab(sources):
            contents = source.data.index_select(0, on_device(source_slots, self.device))
            for target, which, target_slots in self._by_slab(targets[where]):
                rows = self._select(contents, which).view(torch.int32)
                target.data.view(torch.int32).index_copy_(0, on_device(target_slots, self.device).long(), rows)

    def write_rows(self, pages: Indices, rows: Indices, encoded: Tensor) -> None:
        for slab, where, slots in self._by_slab(pages):
            slab.write(slots, rows[where], self._select(encoded, where))

    def read_rows(self, pages: Indices, rows: Indices) -> Tensor:
        """Encoded rows, from one page or more of one format."""
        return self._join([(where, slab.read(slots, rows[where])) for slab, where, slots in self._by_slab(pages)])

    def read_tokens(self, pages: Indices, tokens: Indices) -> Tensor:
        """Decoded float32 tokens, from one page or more of any formats of one width."""
        parts = []
        for slab, where, slots in self._by_slab(pages):
            page = slab.page
            if page.by_channel:
                distinct, which = np.unique(slots, return_inverse=True)
                owners, channels = ranges(np.zeros_like(distinct), np.full_like(distinct, page.width))
                whole = codec.decode(slab.read(distinct[owners], channels), page).unflatten(0, (-1, page.width))
                numbers = whole[on_device(which, self.device), :, on_device(tokens[where], self.device)]
            else:
                numbers = codec.decode(slab.read(slots, tokens[where]), page)
            parts.append((where, numbers.float()))
        return self._join(parts)

    def _by_slab(self, pages: Indices) -> Iterator[tuple[Slab, Indices | slice, Indices]]:
        """Each slab among the pages, where its pages are in the list, and their slots."""
        if not len(pages):
            return
        numbers, slots = pages >> SLOT_BITS, pages & _SLOT_MASK
        present = np.flatnonzero(np.bincount(numbers)).tolist()
        for number in present:
            slab = self.slabs[number]
            assert slab is not None, "a page was used after its release"
            where = slice(None) if len(present) == 1 else np.flatnonzero(numbers == number)
            yield slab, where, slots[where]

    def _select(self, rows: Tensor, where: Indices | slice) -> Tensor:
        return rows if isinstance(where, slice) else rows.index_select(0, on_device(where, self.device))

    def _join(self, parts: list[tuple[Indices | slice, Tensor]]) -> Tensor:
        if len(parts) == 1:
            return parts[0][1]
        joined = parts[0][1].new_empty(sum(len(rows) for _, rows in parts), parts[0][1].shape[1])
        for where, rows in parts:
            joined[where] = rows
        return joined
