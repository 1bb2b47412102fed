"""What a scorer sees. Everything is computed on first use, for many heads at once."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvfold.kernels.backend import Reduction
from kvfold.paging.group_cache import NewKV
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.layout import PAGE_TOKENS, Layout, PageFormat
from kvfold.paging.metadata import Queries
from kvfold.paging.page_table import PageTable
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from kvfold.methods.eviction.evictor import EvictingGroupCache


@dataclass
class Candidates:
    """The stored tokens of some heads, followed by their new ones. An *entry* is an index into those."""

    owner: "EvictingGroupCache"
    new: NewKV
    queries: Queries | None = None
    """Of the pass that brought the new tokens."""
    moments: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By head number, where they are at hand unrounded."""
    replay: Tensor | None = None
    """[heads, positions]"""

    def __post_init__(self) -> None:
        self.heads = self.new.heads
        self.stored = self.owner.stored[self.heads]
        self.lengths = self.stored + self.new.counts
        self.seen = self.owner.seen[self.heads] + self.new.counts

    @cached_property
    def positions(self) -> list[Indices]:
        start = self.owner.keys.start[self.heads]
        owners, indices = ranges(start, start + self.lengths)
        return np.split(self.owner.positions(self.heads[owners], indices), self.lengths.cumsum()[:-1])

    @cached_property
    def keys(self) -> list[Tensor]:
        keys = self._decoded(self.owner.keys, self.new.keys, self.owner.shape.head.key_width)
        return [torch.cat(own, dim=1) for own in zip(keys, self.values, strict=True)] if self.owner.is_latent else keys

    @cached_property
    def values(self) -> list[Tensor]:
        return self._decoded(self.owner.values, self.new.values, self.owner.shape.head.value_width)

    def _decoded(self, side: PageTable, new: Tensor, width: int) -> list[Tensor]:
        owners, indices = ranges(side.start[self.heads], side.length[self.heads])
        stored = side.read(self.heads[owners], indices) if len(owners) else new[:0].float()
        parts = zip(stored.split(self.stored.tolist()), new.split(self.new.counts.tolist()), strict=True)
        return [torch.cat([old, fresh.float()])[:, :width] for old, fresh in parts]

    def pass_attention(self) -> Tensor:
        """[heads, entries]: from the pass's own queries, summed over them and averaged over the group."""
        assert self.queries is not None
        positions = self.queries.positions
        if self.owner.window and self.new.counts.any():
            visible = self._visible(positions)
        else:
            # The pass's tokens are the last entries, so no positions need to be read, which counts in a decode step.
            ends = np.where(positions >= 0, positions + 1 + (self.lengths - self.seen)[:, None], 0)
            visible = np.stack([np.zeros_like(ends), ends], axis=-1)
        return self._attention_scores(self.queries, visible, "sum") / self.owner.shape.group

    @cached_property
    def _recent(self) -> Queries:
        if self.owner.recent is None:
            raise _undeclared("recent_attention or recent_votes", "last_queries=N")
        return self.owner.recent.recall(self.heads, self.queries)

    @cached_property
    def recent_attention(self) -> Tensor:
        recent = self._recent
        counts = on_device(np.maximum((recent.positions >= 0).sum(1, keepdims=True), 1), recent.vectors.device)
        return self._attention_scores(recent, self._visible(recent.positions), "sum") / (
            counts * self.owner.shape.group
        )

    @cached_property
    def recent_votes(self) -> Tensor:
        recent = self._recent
        seen = np.clip(recent.positions + 1, 1, self.owner.window or None)
        thresholds = recent.log_sum_exp - on_device(seen, recent.vectors.device).float().log().unsqueeze(-1)
        # A token that sees only itself gives exactly the even share, which rounding must not turn into a vote.
        voters = Queries(recent.vectors, thresholds, np.where(seen > 1, recent.positions, -1))
        return self._attention_scores(voters, self._visible(voters.positions), "votes")

    def _visible(self, query_positions: Indices) -> Indices:
        oldest = query_positions + 1 - self.owner.window if self.owner.window else np.zeros_like(query_positions)
        bounds = np.stack([oldest, query_positions + 1], axis=-1)
        return np.stack([np.searchsorted(own, wanted) for own, wanted in zip(self.positions, bounds, strict=True)])

    def _attention_scores(self, queries: Queries, visible: Indices, reduction: Reduction) -> Tensor:
        owner, new = self.owner, self.new
        sides = [(owner.keys, new.keys), (owner.values, new.values)][: 1 + owner.is_latent]
        tables = [side.tables().select(self.heads) for side, _ in sides]
        if new.counts.any():
            staged = [stage(side, new.counts, fresh) for side, fresh in sides]
            tables = [own.followed_by(later.tables()) for own, later in zip(tables, staged, strict=True)]
        return owner.kernel.attention_scores(tables[0], queries, visible, owner.shape.softcap, reduction, *tables[1:])


def stage(beside: PageTable, counts: Indices, keys: Tensor) -> PageTable:
    """Puts keys, as they are, into pages that last as long as the result does."""
    page = PageFormat.plain(str(keys.dtype).removeprefix("torch."), PAGE_TOKENS, keys.shape[-1])
    staged = PageTable(beside.pool, Layout(page), len(counts))
    staged.append(np.arange(len(counts)), counts, keys)
    return staged


class HeadView:
    """The n tokens of one KV head that could stay, oldest first. Tensors are float32, and must not be changed."""

    def __init__(self, candidates: Candidates, index: int) -> None:
        self._all, self._index, self._number = candidates, index, int(candidates.heads[index])
        owner = candidates.owner
        self.layer = owner.layer_of(self._number)
        self.kv_head = self._number % owner.kv_heads
        self.tokens_seen = int(candidates.seen[index])
        positions = candidates.positions[index]
        # What the next query cannot see in a sliding layer is no candidate.
        slides = owner.window and not owner.window_counts_slots
        first = int(np.searchsorted(positions, self.tokens_seen + 1 - owner.window)) if slides else 0
        self.entries = slice(first, len(positions))
        self._positions = positions[self.entries]

    @cached_property
    def positions(self) -> Tensor:
        """[n], int64: how many tokens came before each."""
        return on_device(self._positions, self._all.owner.shape.device)

    @property
    def keys(self) -> Tensor:
        """[n, width], after the rotary embedding. In latent attention, the latent follows."""
        return self._all.keys[self._index][self.entries]

    @property
    def values(self) -> Tensor:
        """[n, width]"""
        return self._all.values[self._index][self.entries]

    @property
    def total_attention(self) -> Tensor:
        """[n]: summed over all queries so far, and averaged over the query heads."""
        if self._all.owner.totals is None:
            raise _undeclared("total_attention", "total_attention=True")
        return self._all.owner.totals.totals[self._number, self.entries]

    @property
    def recent_attention(self) -> Tensor:
        """[n]: the mean over the last queries and over the query heads."""
        return self._all.recent_attention[self._index, self.entries]

    @property
    def recent_votes(self) -> Tensor:
        """[n]: how many of the last queries, of all query heads, gave the token more than an even share."""
        return self._all.recent_votes[self._index, self.entries]

    @property
    def replay_attention(self) -> Tensor:
        """[n]: the most attention while the text was repeated. Only `kvzip` has it."""
        if self._all.replay is None:
            raise RecipeError("Only kvzip has replay_attention.")
        return self._all.replay[self._index, self.positions]

    def future_queries(self, count: int) -> tuple[Tensor, Tensor]:
        """The mean [query heads, width] and covariance of the scaled queries, at the next `count` positions."""
        owner = self._all.owner
        if owner.moments is None:
            raise _undeclared("future_queries", "query_moments=True")
        mean, covariance = self._all.moments.get(self._number) or owner.moments.read(self._number)
        future, width = range(self.tokens_seen, self.tokens_seen + count), owner.shape.head.key_width
        identity = torch.eye(mean.shape[-1], dtype=torch.float32, device=mean.device)
        turn = owner.rotaries[self.layer].rotate_on_average(identity, future)[:, :width]
        return mean @ turn, turn.T @ covariance @ turn


def _undeclared(used: str, need: str) -> RecipeError:
    return RecipeError(f"A scorer that uses {used} must set needs = kvfold.eviction.Needs({need}).")
