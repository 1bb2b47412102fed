"""The keys, values and positions of all KV heads of layers that are alike."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from kvfold.paging.cursor import AppendCursor
from kvfold.paging.index import PageIndex
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.layout import POSITIONS, Layout
from kvfold.paging.metadata import AttentionMetadata, Queries
from kvfold.paging.page_table import PageTable
from kvfold.paging.pool import Pool
from kvfold.paging.spill import Spiller

if TYPE_CHECKING:
    from kvfold.paging.budget import TokenBudget

TOKENS_CUT_AT_ONCE = 16384  # bounds what is decoded or copied at a time

_WORKING_COPIES = 3


@dataclass(frozen=True)
class NewKV:
    """New tokens that are not stored yet: `counts[i]` consecutive rows for head `heads[i]`."""

    heads: Indices
    counts: Indices
    keys: Tensor
    values: Tensor

    @property
    def firsts(self) -> Indices:
        firsts: Indices = self.counts.cumsum() - self.counts
        return firsts

    def select(self, which: Indices) -> "NewKV":
        if np.array_equal(which, np.arange(len(self.heads))):
            return self
        firsts = self.firsts[which]
        rows = on_device(ranges(firsts, firsts + self.counts[which])[1], self.keys.device)
        return NewKV(self.heads[which], self.counts[which], self.keys[rows], self.values[rows])


class GroupCache:
    """Heads are numbered [sequence, layer, KV head]. A sliding `window` of 0 means none.

    A token's position is the number of tokens that its sequence had seen before it. It equals its index until the
    head is evicted from. Eviction writes down the survivors' positions, and later tokens follow on implicitly.
    """

    window_counts_slots = False
    """Whether the window spans that many stored tokens, whatever their positions."""
    evicts = False
    appends_plainly = True
    """Whether `absorb` does nothing but append keys and values as they are."""
    is_latent = False
    index: PageIndex | None = None
    """Lets a decode step read only some of the pages."""
    spiller: Spiller | None = None
    """Moves pages to the next tier."""

    def __init__(
        self, pool: Pool, layouts: tuple[Layout, Layout], *, sequences: int, layers: int, kv_heads: int, window: int = 0
    ) -> None:
        self.layers, self.kv_heads, self.window = layers, kv_heads, window
        count = sequences * layers * kv_heads
        self.keys, self.values = (PageTable(pool, layout, count) for layout in layouts)
        self.evicted = np.zeros(count, np.int64)
        self.written_positions: PageTable | None = None

    @property
    def stored(self) -> Indices:
        return self.keys.length - self.keys.start

    @property
    def seen(self) -> Indices:
        return self.keys.length + self.evicted

    @property
    def nbytes(self) -> int:
        reach = sum(part.nbytes for part in (self.index, self.spiller) if part)
        return self.keys.nbytes + self.values.nbytes + self._position_bytes + reach

    @property
    def streams(self) -> list[PageTable]:
        summaries = self.index.stream if self.index else None
        return list(filter(None, (self.keys, self.values, self.written_positions, summaries)))

    def contested_bytes(self) -> int:
        """Of the shared pages that storing tokens may copy or let go of, which leaves them with their other owners."""
        if self.evicts or self.window:
            pages = np.concatenate([stream.pages for stream in self.streams])
        else:
            sides = self.keys, self.values
            pages = np.concatenate([side.pages if self.spiller else side.open_pages for side in sides])
        pool = self.keys.pool
        return pool.measure(pages[pool.references(pages) > 1])

    @property
    def _position_bytes(self) -> int:
        return self.evicted.nbytes + (self.written_positions.nbytes if self.written_positions else 0)

    def numbers(self, layer: int | None = None) -> Indices:
        """[sequences, heads]: the numbers of one layer's heads, or of all."""
        every = np.arange(len(self.evicted)).reshape(-1, self.layers, self.kv_heads)
        return every.reshape(len(every), -1) if layer is None else every[:, layer]

    def select(self, sequences: Indices) -> Self:
        """New heads that share the pages of these sequences, which may repeat."""
        heads = self.numbers()[sequences].ravel()
        other = copy.copy(self)
        other.keys, other.values, other.evicted = (
            self.keys.select(heads),
            self.values.select(heads),
            self.evicted[heads],
        )
        other.written_positions = self.written_positions and self.written_positions.select(heads)
        other.index = self.index and self.index.select(heads)
        other.spiller = self.spiller and self.spiller.select(heads)
        return other

    def join(self, others: Sequence[Self]) -> Self:
        """New heads that share the pages of these sequences, and then of the others', which are in the same pool."""
        joined, every = copy.copy(self), [self, *others]
        joined.keys = self.keys.join([other.keys for other in others])
        joined.values = self.values.join([other.values for other in others])
        joined.evicted = np.concatenate([heads.evicted for heads in every])
        if any(heads.written_positions for heads in every):
            joined.written_positions = self._written().join([other._written() for other in others])
        joined.index = self.index and self.index.join([other.index for other in others if other.index])
        joined.spiller = self.spiller and self.spiller.join([other.spiller for other in others if other.spiller])
        return joined

    def cursors(self) -> tuple[AppendCursor, AppendCursor] | None:
        """Return those of keys and of values, if a decode step has only to write its tokens there."""
        if self.evicts or self.window or self.index or self.spiller or not self.appends_plainly:
            return None
        keys, values = self.keys.cursor(), self.values.cursor()
        return (keys, values) if keys and values else None

    def plan(self, sequences: Indices) -> AttentionMetadata:
        """For a step in which sequence i has `count` new tokens at `[row, start:]`, given as (row, start, count)."""
        first_visible = None
        if self.window and self.written_positions:
            heads = self.numbers().ravel()
            oldest = self.seen[:, None] + np.arange(sequences[:, 2].max()) + 1 - self.window
            first_visible = np.maximum(self.index_at(heads, oldest) - self.keys.start[:, None], 0).astype(np.int32)
        for offload_segment in self.keys.pool.offload_segments:
            offload_segment.backing.check()
        cursors = self.cursors()
        return AttentionMetadata(
            cursors[0].tables if cursors else self.keys.tables(),
            cursors[1].tables if cursors else self.values.tables(),
            sequences.astype(np.int32),
            self.layers,
            self.kv_heads,
            self.window,
            first_visible,
            self.spiller.buffer_bytes if self.spiller else 0,
            self.index.summaries(self.keys) if self.index and (sequences[:, 2] == 1).any() else None,
            self.is_latent,
        )

    def append(self, heads: Indices, counts: Indices, keys: Tensor, values: Tensor) -> None:
        """Adds `counts[i]` rows to head `heads[i]`, and lets go of what the next query cannot see."""
        start = self._start_after(heads, counts)
        self.keys.append(heads, counts, keys, start)
        self.values.append(heads, counts, values, start)
        self.settle(heads)

    def absorb(self, new: NewKV, queries: Queries | None, quota: "TokenBudget") -> None:
        """Stores a pass's tokens. Some heads choose how by its queries."""
        self.append(new.heads, new.counts, new.keys, new.values)

    def settle(self, heads: Indices) -> None:
        """Summarises new pages and then spills them, while they are still at hand."""
        if self.index:
            self.index.update(self.keys, heads)
        if self.spiller:
            self.spiller.update(self.keys, self.values, heads)

    def _unsettle(self, heads: Indices, intact: Indices) -> None:
        """For when all but the heads' first `intact` body tokens have changed."""
        if self.index:
            self.index.forget(heads, intact)
        if self.spiller:
            self.spiller.forget(heads)
        self.settle(heads)

    def overwrite_keys(self, heads: Indices, indices: Indices, keys: Tensor) -> None:
        """Replaces sinks, or any keys of a layout that packs nothing. Heads may repeat."""
        self.keys.overwrite(heads, indices, keys)
        if not self.keys.layout.residual:
            distinct = np.unique(heads)
            self._unsettle(distinct, np.zeros_like(distinct))

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        """The most that `nbytes` can be after an `append` of between `least` and `counts` rows."""
        start = self._start_after(heads, least)
        pages = sum(side.bytes_after(heads, counts, start) for side in (self.keys, self.values))
        if self.spiller:
            pages = self.spiller.bytes_after(self.keys, self.values, counts, start, unspilled=pages)
        return self._position_bytes + pages + (self.index.bytes_after(self.keys, counts, start) if self.index else 0)

    def _start_after(self, heads: Indices, counts: Indices) -> Indices | None:
        if not self.window:
            return None
        oldest = self.seen[heads] + counts + 1 - self.window
        start: Indices = np.maximum(self.index_at(heads, oldest[:, None])[:, 0], self.keys.start[heads])
        return start

    def index_at(self, heads: Indices, positions: Indices) -> Indices:
        """For [heads, n] positions, the index of the first token that is not before each."""
        implicit = positions - self.evicted[heads, None]
        if not self.written_positions or self.window_counts_slots:
            return np.asarray(np.maximum(implicit, 0))
        explicit = self.written_positions.length[heads]
        owners, indices = ranges(np.zeros_like(explicit), explicit)
        # Setting each head's positions apart makes one sorted list of them all.
        written = (owners << 32) + self.positions(heads[owners], indices)
        wanted = (np.arange(len(heads))[:, None] << 32) + np.maximum(positions, 0)
        before = np.searchsorted(written, wanted) - (explicit.cumsum() - explicit)[:, None]
        return np.asarray(before + np.maximum(implicit - explicit[:, None], 0))

    def positions(self, heads: Indices, indices: Indices) -> Indices:
        """The position of token `indices[i]` of head `heads[i]`."""
        positions = indices + self.evicted[heads]
        if self.written_positions:
            explicit = np.flatnonzero(indices < self.written_positions.length[heads])
            if len(explicit):
                positions[explicit] = (
                    self.written_positions.read_body(heads[explicit], indices[explicit]).cpu().numpy()[:, 0]
                )
        return positions

    def keep(self, heads: Indices, counts: Indices, indices: Indices, new: NewKV | None = None) -> None:
        """Evicts all but these tokens: `counts[i]` rising indices for head `heads[i]`.

        Indices from a head's length on choose among its `new` tokens, so that those which go are never packed.
        """
        pool, length = self.keys.pool, self.keys.length[heads]
        owners = np.repeat(np.arange(len(heads)), counts)
        positions = on_device(self.positions(heads[owners], indices), pool.device).to(torch.int32)
        self.evicted[heads] = self.seen[heads] + (new.counts if new else 0) - counts
        is_new = indices >= length[owners]
        new_counts = np.bincount(owners[is_new], minlength=len(heads))
        for side in (self.keys, self.values):
            side.keep(heads, counts - new_counts, indices[~is_new])
        if new and is_new.any():
            rows = on_device((indices + (new.firsts - length)[owners])[is_new], pool.device)
            self.keys.append(heads, new_counts, new.keys.index_select(0, rows))
            self.values.append(heads, new_counts, new.values.index_select(0, rows))
        written = self.write_positions()
        written.truncate(heads, np.zeros_like(counts))
        written.append(heads, counts, positions.unsqueeze(1))
        self._unsettle(heads, np.zeros_like(counts))

    def write_positions(self) -> PageTable:
        self.written_positions = self._written()
        return self.written_positions

    def _written(self) -> PageTable:
        return self.written_positions or PageTable(self.keys.pool, POSITIONS, len(self.evicted))

    def most_bytes(self, tokens: int, longest: int) -> int:
        """An upper bound on `nbytes`, where heads hold `tokens` on average, and none more than `longest`."""
        # Uneven heads each end in a part-filled page, and a sliding one also starts in one.
        spare = (longest > tokens) + (self.window > 0)
        pages = sum(side.most_bytes(tokens, longest, spare) for side in (self.keys, self.values))
        whole = pages + self.most_beside_pages(tokens, longest)
        return min(whole, self.most_bytes_spilled(tokens, longest, self.spiller.quota)) if self.spiller else whole

    def most_bytes_spilled(self, tokens: int, longest: int, quota: int) -> int:
        """The same, where each head keeps `quota` whole pages and spills the others."""
        assert self.spiller is not None
        pages = self.spiller.most_bytes(self.keys, self.values, longest, quota)
        return pages + self.most_beside_pages(tokens, longest)

    def most_beside_pages(self, tokens: int, longest: int) -> int:
        spare, total = (longest > tokens) + (self.window > 0), self.evicted.nbytes
        if self.written_positions or self.evicts:
            total += self._written().most_bytes(tokens, longest, spare)
        if self.index:
            total += self.index.most_bytes(tokens, longest, spare)
        return total + (self.spiller.most_own_bytes if self.spiller else 0)

    def working_bytes(self, tokens: int) -> int:
        """A generous bound on the new pages and the passing copies of an append of this many tokens to every head."""
        sides = self.keys, self.values
        rows = len(self.evicted) * (tokens + max(side.layout.step for side in sides))
        if self.evicts or self.index:  # which decode some heads at a time
            rows += min(int(self.stored.sum()), self.kv_heads * int(self.stored.max()) + TOKENS_CUT_AT_ONCE) * 2
        pages = sum(side.most_bytes(tokens, tokens, 1) for side in sides)
        return 2 * pages + _WORKING_COPIES * rows * sum(4 * side.layout.body.width for side in sides)

    def can_rewind(self, counts: Indices) -> bool:
        """Whether each head still holds all that it did `counts[i]` tokens ago."""
        settled = self.written_positions.length if self.written_positions else 0
        return bool(((counts == 0) | ((self.keys.start == 0) & (self.keys.length - counts >= settled))).all())

    def rewind(self, counts: Indices) -> None:
        """Forgets each head's last `counts[i]` tokens."""
        heads, length = self.numbers().ravel(), self.keys.length - counts
        self.keys.truncate(heads, length)
        self.values.truncate(heads, length)
        self._unsettle(heads, self.keys.body_tokens(heads))
