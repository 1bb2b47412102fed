"""Decides which pages leave the model's memory, and accounts for those that stay."""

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

_UNSETTLED = -1


class SpillTarget(Protocol):
    shards: int
    is_fetched: bool
    """Whether attention reads far pages into this process."""

    def open_segment(self, block: Block) -> OffloadSegment: ...


class Spiller:
    """A page is *whole* once both its keys and its values fill it. Each head keeps its first `quota` whole pages in
    memory. The others are far, each beside its other half, and no page is far that is not whole.
    """

    def __init__(self, tier: SpillTarget, layouts: Layouts, sequences: int, heads: int, *, by_token: bool) -> None:
        """`heads` is for each sequence. `by_token` asks for that layout even where rows must then be repacked."""
        keys, values = (layout.body for layout in layouts)
        self._tier = tier
        self.block = Block(keys, values, not keys.is_packed or (by_token and not keys.by_channel))
        self.quota = 0
        # For each head: how many whole pages it had when it was last looked at, and how many stayed and went.
        self._counters = np.zeros((3, sequences * heads), np.int32)
        self._buffer_bytes = fetch_buffer_bytes(layouts, heads) if tier.is_fetched else 0

    @property
    def buffer_bytes(self) -> int:
        return self._buffer_bytes if self._counters[2].any() else 0

    @property
    def nbytes(self) -> int:
        return self._counters.nbytes + self.buffer_bytes

    @property
    def most_own_bytes(self) -> int:
        return self._counters.nbytes + self._buffer_bytes

    def select(self, heads: Indices) -> Self:
        other = copy.copy(self)
        other._counters = self._counters[:, heads]
        return other

    def join(self, others: Sequence[Self]) -> Self:
        joined = copy.copy(self)
        joined._counters = np.hstack([spiller._counters for spiller in (self, *others)])
        return joined

    def forget(self, heads: Indices) -> None:
        self._counters[0, heads] = _UNSETTLED

    def _whole(self, keys: PageTable, values: PageTable, heads: Indices, added: Indices | None = None) -> Indices:
        tokens = np.minimum(keys.body_tokens(heads, added), values.body_tokens(heads, added))
        return np.asarray(tokens // self.block.keys.tokens)

    def _due(self, heads: Indices, whole: Indices) -> Mask:
        return np.asarray((whole != self._counters[0, heads]) | (self._counters[1, heads] > self.quota))

    def is_due(self, keys: PageTable, values: PageTable, added: Indices) -> bool:
        heads = np.arange(len(added))
        return bool(self._due(heads, self._whole(keys, values, heads, added)).any())

    def update(self, keys: PageTable, values: PageTable, heads: Indices) -> None:
        whole = self._whole(keys, values, heads)
        due = self._due(heads, whole)
        if not due.any():
            return
        heads, whole = heads[due], whole[due]
        columns = max(side.body_table.shape[1] for side in (keys, values))
        is_whole = np.arange(columns) < (whole - keys.first_page(heads))[:, None]
        far = [side.pool.is_offloaded(_padded(side.body_table[heads], columns)) for side in (keys, values)]
        paired = is_whole & far[0] & far[1]
        for side, own in zip((keys, values), far, strict=True):
            owners, strays = np.nonzero(own & ~paired)
            side.bring_back(heads[owners], strays)
        near = is_whole & ~paired
        going = near & (near.cumsum(1) > self.quota)
        owners, cells = np.nonzero(going)
        for shard in range(self._tier.shards):
            mine = heads[owners] % self._tier.shards == shard
            if mine.any():
                self._spill(keys, values, heads[owners[mine]], cells[mine], shard)
        self._counters[:, heads] = whole, (near & ~going).sum(1), (paired | going).sum(1)

    def _spill(self, keys: PageTable, values: PageTable, heads: Indices, columns: Indices, shard: int) -> None:
        pool, block = keys.pool, dataclasses.replace(self.block, shard=shard)
        key_pages, value_pages = keys.body_table[heads, columns], values.body_table[heads, columns]
        # Beams share pages, which are written once. The order is kept, so that a head's blocks follow each other.
        pairs = key_pages.astype(np.int64) << 32 | value_pages
        _, firsts, which = np.unique(pairs, return_index=True, return_inverse=True)
        distinct = np.sort(firsts)
        open_segment = functools.partial(self._tier.open_segment, block)
        copies = pool.offload(key_pages[distinct], value_pages[distinct], block, open_segment)
        for side, own in zip((keys, values), copies, strict=True):
            pages = own[np.searchsorted(distinct, firsts[which])]
            pool.share(np.delete(pages, distinct))
            side.replace_pages(heads, columns, pages)

    def bytes_after(
        self, keys: PageTable, values: PageTable, added: Indices, start: Indices | None, unspilled: int
    ) -> int:
        """An upper bound on both streams and this, after an append to all heads that would else take `unspilled`."""
        heads, tokens = np.arange(len(added)), self.block.keys.tokens
        first = keys.first_page(heads, start)
        going = np.maximum(self._whole(keys, values, heads, added) - first - self.quota, 0)
        unshared = 0
        for side in (keys, values):
            pages = np.maximum(-(-side.body_tokens(heads, added) // tokens) - first, 0)
            columns = max(int(pages.max()), side.body_table.shape[1])
            unshared += side.most_bytes(0, columns * tokens, 0) + int((pages - going).sum()) * side.layout.body.nbytes
        return min(unspilled, unshared) + (self.most_own_bytes if going.any() else self.nbytes)

    def most_bytes(self, keys: PageTable, values: PageTable, longest: int, quota: int) -> int:
        """An upper bound on both streams, where no head holds more than `longest` tokens."""
        total, tokens = 0, self.block.keys.tokens
        for side, other in ((keys, values.layout), (values, keys.layout)):
            # Tokens that one side has packed wait in memory for the other.
            in_step = (side.layout.recent, side.layout.step) == (
                other.recent,
                other.step,
            ) and not keys.layout.body.by_channel
            waiting = 0 if in_step else max(other.residual - side.layout.recent, 0)
            total += side.most_bytes(waiting + quota * tokens, longest + tokens, 1)
        return total


def _padded(table: Indices, columns: int) -> Indices:
    return np.pad(table, ((0, 0), (0, columns - table.shape[1])), constant_values=NO_PAGE)
