"""The page pool: reference-counted pages of any format, on one device."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging import codec
from kvfold.paging.indexing import Indices, Mask, on_device, ranges
from kvfold.paging.layout import CODE_BLOCK, PageFormat
from kvfold.paging.offload_segment import Block, OffloadedSlab, OffloadSegment
from kvfold.paging.slab import Slab
from kvfold.utils.devices.copies import upload
from kvfold.utils.devices.memory import has_room
from kvfold.utils.errors import SpillError

SLOT_BITS = 20
NO_PAGE = -1

_SLOT_MASK = (1 << SLOT_BITS) - 1
_MOST_OFFLOADED_SLABS = (1 << 31 - SLOT_BITS) - 256  # an id has 31 bits, and slabs in memory need some too
_FIRST_CPU_SLAB_BYTES = 16 << 20
_LEAST_RETURNED_BYTES = 256 << 10
_BYTES_OFFLOADED_AT_ONCE = 4 << 20
_LEAST_GPU_SLAB_BYTES = 2 << 20

Writer = Callable[["Pool", PageFormat, Indices, Indices, Tensor, bool], None]
"""Does what `Pool.write_tokens` does."""
PlainWriter = Callable[["Pool", Indices, Indices, Tensor], None]
"""Does what `Pool.write_plain` does, from contiguous float32 tokens to float32 or float16 pages."""


class Pool:
    """A page id is `slab << SLOT_BITS | slot`. Pages never move, and a new page's contents are arbitrary.

    The pool grows a slab at a time and frees a slab with its last page. On a CPU it also returns the free pages of
    slabs that are still in use. Caches that share a pool may be used from different threads.

    An *offloaded* page lies in a segment of the next tier. It is read and shared like any other, but never written.
    """

    def __init__(
        self, device: torch.device, writer: Writer | None = None, plain_writer: PlainWriter | None = None
    ) -> None:
        self.device, self._writer, self._plain_writer = device, writer, plain_writer
        self.working_bytes = 0
        """The device memory that the pool leaves free when it allocates more than it needs."""
        self.slabs: list[Slab | OffloadedSlab | None] = []
        self.offload_segments: list[OffloadSegment] = []
        self._lock = threading.Lock()
        self._released: deque[Indices] = deque()
        self._unreturned_bytes = 0

    @property
    def used_bytes(self) -> int:
        return sum([slab.used * slab.page.nbytes for slab in self.slabs if isinstance(slab, Slab)])

    def _resident_slabs(self, page: PageFormat | None = None) -> list[tuple[int, Slab]]:
        slabs = enumerate(self.slabs)
        return [(index, slab) for index, slab in slabs if isinstance(slab, Slab) and page in (None, slab.page)]

    def allocate(self, page: PageFormat, count: int) -> Indices:
        """Return new pages with one reference each. The lowest free ones go first, so that later slabs can drain."""
        with self._locked():
            free = sum(len(slab.references) - slab.used for _, slab in self._resident_slabs(page))
            while free < count:
                free += self._grow(page, count - free)
            self._unreturned_bytes = max(0, self._unreturned_bytes - count * page.nbytes)
            allocated = [np.empty(0, np.int64)]
            for index, slab in self._resident_slabs(page):
                if count and slab.used < len(slab.references):
                    slots = np.flatnonzero(slab.references == 0)[:count]
                    slab.references[slots] = 1
                    slab.used += len(slots)
                    count -= len(slots)
                    allocated.append(index << SLOT_BITS | slots)
            return np.concatenate(allocated)

    def _make_slab(self, page: PageFormat, needed: int, held: int) -> Slab:
        if self.device.type == "cpu":  # spare pages cost only address space
            spare = max(3 * held, _FIRST_CPU_SLAB_BYTES // page.nbytes)
        else:
            spare = max(held // 8, _LEAST_GPU_SLAB_BYTES // page.nbytes)
            while spare > needed and not has_room(self.device, spare * page.nbytes + self.working_bytes):
                spare //= 2
        return Slab(page, min(max(needed, spare), 1 << SLOT_BITS), self.device)

    def _grow(self, page: PageFormat, needed: int) -> int:
        slab = self._make_slab(page, needed, sum(len(slab.references) for _, slab in self._resident_slabs(page)))
        if None in self.slabs:
            self.slabs[self.slabs.index(None)] = slab
        else:
            self.slabs.append(slab)
        return len(slab.references)

    def offload(
        self, keys: Indices, values: Indices, block: Block, open_segment: Callable[[], OffloadSegment]
    ) -> tuple[Indices, Indices]:
        """Return offloaded copies of these pairs of pages, with one reference each. A failed write leaves none."""
        copies = [np.empty((2, 0), np.int64)]
        try:
            for done in range(0, len(keys), step := max(1, _BYTES_OFFLOADED_AT_ONCE // block.nbytes)):
                left = np.stack([keys[done : done + step], values[done : done + step]])
                while left.size:
                    offload_segment, pages = self._claim(block, left.shape[1], open_segment)
                    copies.append(pages)
                    now, left = np.split(left, [pages.shape[1]], axis=1)
                    offload_segment.write(
                        pages[0] & _SLOT_MASK, *(self._block_side(page_ids, block) for page_ids in now)
                    )
        except BaseException:
            self.release(np.hstack(copies).ravel())
            raise
        key_copies, value_copies = np.hstack(copies)
        return key_copies, value_copies

    def _claim(
        self, block: Block, most: int, open_segment: Callable[[], OffloadSegment]
    ) -> tuple[OffloadSegment, Indices]:
        with self._locked():
            for offload_segment in self.offload_segments:
                if offload_segment.block == block and len(slots := offload_segment.claim(most)):
                    break
            else:
                if len(self.slabs) >= _MOST_OFFLOADED_SLABS:
                    raise SpillError("The cache has as many offloaded pages as it can address. Use a smaller format.")
                offload_segment = open_segment()
                self.offload_segments.append(offload_segment)
                self.slabs += offload_segment.sides
                slots = offload_segment.claim(most)
            return offload_segment, np.stack(
                [self.slabs.index(slab) << SLOT_BITS | slots for slab in offload_segment.sides]
            )

    def _block_side(self, pages: Indices, block: Block) -> Tensor:
        """Return uint8 [pages, rows, bytes]. A whole page is one row, unless the block is laid out by token."""
        if not block.by_token:
            return self.contents(pages).unsqueeze(1)
        tokens = block.keys.tokens
        rows = self.read_rows(np.repeat(pages, tokens), np.tile(np.arange(tokens), len(pages)))
        return rows.view(torch.uint8).view(len(pages), tokens, -1)

    def is_offloaded(self, pages: Indices, place: str | None = None) -> Mask:
        """Return which page ids are offloaded, for any shape and for `NO_PAGE`. `place` picks one kind of backing."""
        offloaded = [isinstance(slab, OffloadedSlab) and place in (None, slab.backing.place) for slab in self.slabs]
        return np.array([*offloaded, False]).take(pages >> SLOT_BITS)

    def share(self, pages: Indices) -> None:
        """Adds a reference for each time that a page is listed."""
        with self._locked():
            for slab, _, slots in self.by_slab(pages):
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
        for slab, _, slots in self.by_slab(pages):
            np.subtract.at(slab.references, slots, np.int32(1))
            freed = slab.used - int(np.count_nonzero(slab.references))
            slab.used -= freed
            if isinstance(slab, OffloadedSlab):
                continue  # a segment lasts as long as the pool
            if slab.used:
                self._unreturned_bytes += freed * slab.page.nbytes
            else:
                self.slabs[self.slabs.index(slab)] = None
        if self._unreturned_bytes > max(_LEAST_RETURNED_BYTES, self.used_bytes // 8):
            self._unreturned_bytes = 0
            for _, slab in self._resident_slabs():
                slab.return_free_memory()

    def references(self, pages: Indices) -> Indices:
        counts = np.empty(len(pages), np.int32)
        for slab, where, slots in self.by_slab(pages):
            counts[where] = slab.references[slots]
        return counts

    def measure(self, pages: Indices, *, offloaded: bool = False) -> int:
        """Return the bytes of the distinct resident pages among these, or with `offloaded` of the offloaded ones."""
        total = 0
        for slab, _, slots in self.by_slab(pages):
            if isinstance(slab, OffloadedSlab) == offloaded:
                total += int(np.count_nonzero(np.bincount(slots))) * slab.page.nbytes
        return total

    def measure_repeats(self, pages: Indices) -> int:
        """Return the bytes that sharing saves: what these pages would take beyond `measure` if none repeated."""
        resident = [(slab, slots) for slab, _, slots in self.by_slab(pages) if not isinstance(slab, OffloadedSlab)]
        return sum(len(slots) * slab.page.nbytes for slab, slots in resident) - self.measure(pages)

    def contents(self, pages: Indices) -> Tensor:
        """Return uint8 [pages, bytes], for one or more pages of one format."""
        return self._join([(where, slab.contents(slots)) for slab, where, slots in self.by_slab(pages)])

    def copy(self, sources: Indices, targets: Indices) -> None:
        for source, where, source_slots in self.by_slab(sources):
            data = source.contents(source_slots)
            for target, which, target_slots in self.by_slab(targets[where]):
                assert isinstance(target, Slab)
                rows = self._select(data, which).view(torch.int32)
                target.data.view(torch.int32).index_copy_(0, on_device(target_slots, self.device).long(), rows)

    def write_pages(self, pages: Indices, data: NDArray[np.uint8]) -> None:
        for slab, where, slots in self.by_slab(pages):
            assert isinstance(slab, Slab)
            if self.device.type == "cpu":
                slab.array[slots] = data[where]  # NumPy copies on one thread, and leaves the model's threads alone
            else:
                slab.data[on_device(slots, self.device)] = upload(
                    np.require(data[where], requirements="W"), self.device
                )

    def write_tokens(
        self, page: PageFormat, pages: Indices, rows: Indices, tokens: Tensor, fitted: bool = False
    ) -> None:
        """Encodes token i into row `rows[i]` of `pages[i]`. Pages of columns are given whole."""
        if self._writer:
            self._writer(self, page, pages, rows, tokens, fitted)
            return
        if page.by_channel:
            tokens = tokens.unflatten(0, (-1, page.tokens)).transpose(1, 2).reshape(-1, page.tokens)
            pages = np.repeat(pages[:: page.tokens], page.width)
            rows = np.arange(len(pages)) % page.width
        self.write_rows(pages, rows, codec.encode(tokens, page, fitted=fitted))

    def write_plain(self, page: PageFormat, pages: Indices, rows: Indices, tokens: Tensor) -> None:
        """As `write_tokens`, for plain pages and float tokens [..., head_dim]. Values beyond float16 saturate."""
        is_native = tokens.dtype is torch.float32 and page.kind != "bfloat16" and not page.width % CODE_BLOCK
        if self._plain_writer and is_native:
            self._plain_writer(self, pages, rows, tokens.contiguous())
        else:
            self.write_tokens(page, pages, rows, codec.saturate(tokens.flatten(0, -2), getattr(torch, page.kind)))

    def write_rows(self, pages: Indices, rows: Indices, encoded: Tensor) -> None:
        for slab, where, slots in self.by_slab(pages):
            assert isinstance(slab, Slab)
            slab.write(slots, rows[where], self._select(encoded, where))

    def read_rows(self, pages: Indices, rows: Indices) -> Tensor:
        """Return encoded rows, from one or more pages of one format."""
        return self._join([(where, slab.read(slots, rows[where])) for slab, where, slots in self.by_slab(pages)])

    def read_tokens(self, pages: Indices, tokens: Indices) -> Tensor:
        """Return dequantised float32 tokens, from one or more pages of any formats with the same head_dim."""
        parts = []
        for slab, where, slots in self.by_slab(pages):
            page = slab.page
            if page.by_channel:
                distinct, which = np.unique(slots, return_inverse=True)
                owners, channels = ranges(np.zeros_like(distinct), np.full_like(distinct, page.width))
                whole = codec.decode(slab.read(distinct[owners], channels), page).unflatten(0, (-1, page.width))
                decoded = whole[on_device(which, self.device), :, on_device(tokens[where], self.device)]
            else:
                decoded = codec.decode(slab.read(slots, tokens[where]), page)
            parts.append((where, decoded.float()))
        return self._join(parts)

    def by_slab(self, pages: Indices) -> Iterator[tuple[Slab | OffloadedSlab, Indices | slice, Indices]]:
        """Yield each slab that holds some of the pages, their indices in `pages`, and their slots."""
        if not len(pages):
            return
        slab_ids, slots = pages >> SLOT_BITS, pages & _SLOT_MASK
        present = np.bincount(slab_ids).nonzero()[0].tolist()
        for slab_id in present:
            slab = self.slabs[slab_id]
            assert slab is not None, "a page was used after its release"
            where = slice(None) if len(present) == 1 else np.flatnonzero(slab_ids == slab_id)
            yield slab, where, slots[where]

    def _select(self, rows: Tensor, where: Indices | slice) -> Tensor:
        return rows if isinstance(where, slice) else rows.index_select(0, on_device(where, self.device))

    def _join(self, parts: list[tuple[Indices | slice, Tensor]]) -> Tensor:
        if len(parts) == 1:
            return parts[0][1]
        joined = parts[0][1].new_empty(sum(len(rows) for _, rows in parts), parts[0][1].shape[1])
        for where, rows in parts:
            joined[where if isinstance(where, slice) else on_device(where, self.device)] = rows
        return joined
