"""Decides which pages to offload, and accounts for those that stay resident."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from kvfold.paging.indexing import Indices, Mask
from kvfold.paging.layout import Layouts, fetch_buffer_bytes
from kvfold.paging.offload_segment import Block, OffloadSegment
from kvfold.paging.page_table import PageTable
from kvfold.paging.pool import NO_PAGE
from kvfold.paging.sizes import most_resident_bytes

_UNSETTLED = -1


class SpillTarget(Protocol):
    shards: int
    is_fetched: bool
    """Whether attention reads offloaded pages into this process."""

    def open_segment(self, block: Block) -> OffloadSegment: ...


class Spiller:
    """Keeps each head's first `page_budget` whole pages resident, and offloads the other whole pages.

    A page is *whole* once both its keys and its values fill it. Keys and values are offloaded together, and a page that
    is not whole is never offloaded.
    """

    def __init__(self, tier: SpillTarget, layouts: Layouts, sequences: int, heads: int, *, by_token: bool) -> None:
        """`heads` is per sequence. `by_token` asks for that layout of blocks even where rows must then be repacked."""
        keys, values = (layout.body for layout in layouts)
        self._tier = tier
        self.block = Block(keys, values, not keys.is_packed or (by_token and not keys.by_channel))
        self.page_budget = 0
        # For each head at its last update: its whole pages, and how many of them are resident and offloaded.
        self.counters = np.zeros((3, sequences * heads), np.int32)
        self._buffer_bytes = fetch_buffer_bytes(layouts, heads) if tier.is_fetched else 0

    @property
    def buffer_bytes(self) -> int:
        return self._buffer_bytes if self.counters[2].any() else 0

    @property
    def nbytes(self) -> int:
        return self.counters.nbytes + self.buffer_bytes

    @property
    def max_nbytes(self) -> int:
        """An upper bound on `nbytes`."""
        return self.counters.nbytes + self._buffer_bytes

    def select(self, heads: Indices) -> Self:
        selected = copy.copy(self)
        selected.counters = self.counters[:, heads]
        return selected

    def join(self, others: Sequence[Self]) -> Self:
        joined = copy.copy(self)
        joined.counters = np.hstack([spiller.counters for spiller in (self, *others)])
        return joined

    def forget(self, heads: Indices) -> None:
        self.counters[0, heads] = _UNSETTLED

    def _whole(self, keys: PageTable, values: PageTable, heads: Indices, added: Indices | None = None) -> Indices:
        tokens = np.minimum(keys.body_tokens(heads, added), values.body_tokens(heads, added))
        return np.asarray(tokens // self.block.keys.tokens)

    def _due(self, heads: Indices, whole: Indices) -> Mask:
        return np.asarray((whole != self.counters[0, heads]) | (self.counters[1, heads] > self.page_budget))

    def is_due(self, keys: PageTable, values: PageTable, added: Indices) -> bool:
        heads = np.arange(len(added))
        return bool(self._due(heads, self._whole(keys, values, heads, added)).any())

    def update(self, keys: PageTable, values: PageTable, heads: Indices) -> None:
        """Offload the heads' whole pages beyond `page_budget`, and bring back those that are no longer whole."""
        whole = self._whole(keys, values, heads)
        due = self._due(heads, whole)
        if not due.any():
            return
        heads, whole = heads[due], whole[due]
        columns = max(page_table.body_table.shape[1] for page_table in (keys, values))
        is_whole = np.arange(columns) < (whole - keys.first_page(heads))[:, None]
        offloaded = [
            page_table.pool.is_offloaded(_padded(page_table.body_table[heads], columns))
            for page_table in (keys, values)
        ]
        paired = is_whole & offloaded[0] & offloaded[1]
        for page_table, is_offloaded in zip((keys, values), offloaded, strict=True):
            owners, strays = np.nonzero(is_offloaded & ~paired)
            page_table.bring_back(heads[owners], strays)
        resident = is_whole & ~paired
        leaving = resident & (resident.cumsum(1) > self.page_budget)
        owners, cells = np.nonzero(leaving)
        for shard in range(self._tier.shards):
            in_shard = heads[owners] % self._tier.shards == shard
            if in_shard.any():
                self._spill(keys, values, heads[owners[in_shard]], cells[in_shard], shard)
        self.counters[:, heads] = whole, (resident & ~leaving).sum(1), (paired | leaving).sum(1)

    def _spill(self, keys: PageTable, values: PageTable, heads: Indices, columns: Indices, shard: int) -> None:
        pool, block = keys.pool, dataclasses.replace(self.block, shard=shard)
        key_pages, value_pages = keys.body_table[heads, columns], values.body_table[heads, columns]
        # Beams share pages, which are written once. The order is kept, so that a head's blocks follow each other.
        pairs = key_pages.astype(np.int64) << 32 | value_pages
        _, firsts, which = np.unique(pairs, return_index=True, return_inverse=True)
        distinct = np.sort(firsts)
        open_segment = functools.partial(self._tier.open_segment, block)
        copies = pool.offload(key_pages[distinct], value_pages[distinct], block, open_segment)
        for page_table, page_copies in zip((keys, values), copies, strict=True):
            pages = page_copies[np.searchsorted(distinct, firsts[which])]
            pool.share(np.delete(pages, distinct))
            page_table.replace_pages(heads, columns, pages)

    def bytes_after(
        self, keys: PageTable, values: PageTable, added: Indices, start: Indices | None, unspilled: int
    ) -> int:
        """Bound the bytes of both page tables and the spiller after an append to all heads.

        `unspilled` is what the tables would take without offloading.
        """
        heads, tokens = np.arange(len(added)), self.block.keys.tokens
        first = keys.first_page(heads, start)
        leaving = np.maximum(self._whole(keys, values, heads, added) - first - self.page_budget, 0)
        unshared = 0
        for page_table in (keys, values):
            pages = np.maximum(-(-page_table.body_tokens(heads, added) // tokens) - first, 0)
            columns = max(int(pages.max()), page_table.body_table.shape[1])
            unshared += (
                page_table.most_bytes(0, columns * tokens, 0)
                + int((pages - leaving).sum()) * page_table.layout.body.nbytes
            )
        return min(unspilled, unshared) + (self.max_nbytes if leaving.any() else self.nbytes)

    def most_bytes(self, keys: PageTable, values: PageTable, longest: int, page_budget: int) -> int:
        """Return an upper bound on the bytes of both page tables, if no head holds more than `longest` tokens."""
        return len(keys.table) * most_resident_bytes((keys.layout, values.layout), longest, page_budget)


def _padded(table: Indices, columns: int) -> Indices:
    return np.pad(table, ((0, 0), (0, columns - table.shape[1])), constant_values=NO_PAGE)
