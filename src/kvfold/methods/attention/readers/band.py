"""Heads whose queries see only the first tokens and a window: `longformer`, and the softmax part of `linear`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from kvfold.kernels.backend import SparseAttend, Sparsity
from kvfold.methods.attention.readers.base import Reader, Step
from kvfold.methods.eviction.trackers import StatefulGroupCache
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import BAND_SLACK
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool

if TYPE_CHECKING:
    from kvfold.cache.groups import KVCacheGroup


class BandGroupCache(StatefulGroupCache):
    """They hold the `opening` tokens and the last `reach`, and cut what lies between once it is worth a rewrite."""

    evicts = True

    def __init__(self, pool: Pool, group: "KVCacheGroup", rows: int, band: tuple[int, int]) -> None:
        super().__init__(pool, group.layouts, sequences=rows, layers=len(group.layers), kv_heads=group.shape.kv_heads)
        self.opening, self.reach = band

    def absorb(self, new: NewKV, queries: Queries | None, quota: TokenBudget) -> None:
        is_due = self.stored[new.heads] + new.counts > self._most_tokens
        if not is_due.all():
            rest = new.select(np.flatnonzero(~is_due))
            self.append(rest.heads, rest.counts, rest.keys, rest.values)
        if is_due.any():
            due = new.select(np.flatnonzero(is_due))
            ends = self.stored[due.heads] + due.counts
            indices = np.hstack(
                [np.tile(np.arange(self.opening), (len(ends), 1)), ends[:, None] + np.arange(-self.reach, 0)]
            )
            self.keep(due.heads, np.full(len(ends), indices.shape[1]), indices.ravel(), due)

    def first_keys(self, offsets: Indices) -> Indices:
        """[heads, offsets]: where the windows of the next tokens begin."""
        return np.maximum(self.stored[:, None] + offsets - self.reach, self.opening)

    @property
    def _most_tokens(self) -> int:
        return self.opening + self.reach + BAND_SLACK

    def most_bytes(self, tokens: int, longest: int) -> int:
        return super().most_bytes(min(tokens, self._most_tokens), min(longest, self._most_tokens))

    def most_bytes_spilled(self, tokens: int, longest: int, quota: int) -> int:
        return super().most_bytes_spilled(min(tokens, self._most_tokens), min(longest, self._most_tokens), quota)

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        longest = int((self.seen[heads] + counts).max())
        return self.most_bytes(longest, longest)


class BandReader(Reader):
    is_sparse = True

    def __init__(self, band: tuple[int, int], layers: frozenset[int], dilation: int = 1) -> None:
        self.band, self.layers, self._dilation = band, layers, dilation

    def make_heads(self, pool: Pool, group: "KVCacheGroup", rows: int) -> GroupCache:
        return BandGroupCache(pool, group, rows, self.band)

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        assert isinstance(step.heads, BandGroupCache)
        first = step.by_head(step.heads.first_keys(step.offsets))[:, 0]
        sparsity = Sparsity(first, np.full(first.shape[:2], step.heads.opening), self._dilation)

        def attend_to_band(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            return attend(layer, queries, keys, values, sparsity=sparsity, **options)

        return attend_to_band
