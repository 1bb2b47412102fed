"""The kinds of `GroupCache` that several methods, or any plug-in, can use."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvfold.methods.context import KVCacheGroup
from kvfold.methods.head_state import HeadState
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.layout import BAND_SLACK
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool


class StatefulGroupCache(GroupCache):
    """Each `HeadState` among its attributes is forked, joined, counted and saved with its heads.

    Their tensors change in place, so they are made and changed outside `inference_mode`.
    """

    appends_plainly = False

    def head_states(self) -> dict[str, HeadState]:
        return {name: value for name, value in vars(self).items() if isinstance(value, HeadState)}

    def records(self) -> dict[str, Tensor | Indices]:
        states = self.head_states().items()
        return {f"{name}.{field}": array for name, state in states for field, array in state.arrays().items()}

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(state.nbytes for state in self.head_states().values())

    def max_overhead_bytes(self, tokens: int, longest: int) -> int:
        state_bytes = sum(state.most_bytes(longest) for state in self.head_states().values())
        return super().max_overhead_bytes(tokens, longest) + state_bytes

    @torch.inference_mode(False)
    def select(self, sequences: Indices) -> Self:
        selected, heads = super().select(sequences), self.head_ids()[sequences].ravel()
        vars(selected).update({name: state.select(heads) for name, state in self.head_states().items()})
        return selected

    @torch.inference_mode(False)
    def join(self, others: Sequence[Self]) -> Self:
        joined = super().join(others)
        for name, state in self.head_states().items():
            setattr(joined, name, state.join([getattr(other, name) for other in others]))
        return joined


class BandGroupCache(StatefulGroupCache):
    """Holds the first `opening` tokens and the last `reach`. It evicts those between once that is worth a rewrite."""

    evicts = True

    def __init__(self, pool: Pool, group: KVCacheGroup, rows: int, band: tuple[int, int]) -> None:
        super().__init__(pool, group.layouts, sequences=rows, layers=len(group.layers), kv_heads=group.shape.kv_heads)
        self.opening, self.reach = band

    def absorb(self, new: NewKV, queries: Queries | None, budget: TokenBudget) -> None:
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
        """Return [heads, offsets]: the index at which the window of each new token begins."""
        return np.maximum(self.stored[:, None] + offsets - self.reach, self.opening)

    @property
    def _most_tokens(self) -> int:
        return self.opening + self.reach + BAND_SLACK

    def most_bytes(self, tokens: int, longest: int) -> int:
        return super().most_bytes(min(tokens, self._most_tokens), min(longest, self._most_tokens))

    def max_bytes_offloaded(self, tokens: int, longest: int, page_budget: int) -> int:
        return super().max_bytes_offloaded(min(tokens, self._most_tokens), min(longest, self._most_tokens), page_budget)

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        longest = int((self.seen[heads] + counts).max())
        return self.most_bytes(longest, longest)


class RoutedGroupCache(GroupCache):
    """Stores only the tokens that `select_tokens` let through, each with its position."""

    evicts = True
    is_routed = True

    def absorb(self, new: NewKV, queries: Queries | None, budget: TokenBudget) -> None:
        assert new.routed is not None
        owners, positions = ranges(self.seen[new.heads], self.seen[new.heads] + new.counts)
        counts, device = np.bincount(owners[new.routed], minlength=len(new.heads)), new.keys.device
        if new.routed.any():
            rows = on_device(np.flatnonzero(new.routed), device)
            self.append(new.heads, counts, new.keys[rows], new.values[rows])
            self.write_positions().append(
                new.heads, counts, on_device(positions[new.routed, None].astype(np.int32), device)
            )
        self.evicted[new.heads] += new.counts - counts

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        before = self.written_positions.nbytes if self.written_positions else 0
        return super().bytes_after(heads, counts, least) - before + self._written().bytes_after(heads, counts)
