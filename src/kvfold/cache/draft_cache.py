"""A small cache in memory, on which a model drafts for its own full cache."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.padding import PaddingMask
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.page_table import PageTable
from kvfold.paging.spans import PageSpans


class DraftCache:
    """Each head's most attended tokens, in no order, and then the tokens since the last verification.

    Every verification overwrites all of it, so it is never saved, swapped or shared.
    """

    def __init__(self, kv_config: KVCacheConfig) -> None:
        """It takes its pages from the pools of `kv_config`, which is that of the full cache."""
        self._kept = kv_config.recipe.draft_cache_tokens
        self.kv_cache = PagedKVCache(dataclasses.replace(kv_config, recipe=kv_config.recipe.without_transparent()), 1)
        for group_cache in self.kv_cache.groups:
            group_cache.window = 0  # a token's index says nothing of its position

    @property
    def nbytes(self) -> int:
        return sum(group_cache.nbytes for group_cache in self.kv_cache.groups)

    def make_room(self, group: int, stored: int, new_tokens: int) -> GroupCache:
        """Return a group with the slots that a verification of `new_tokens` on `stored` ones fills."""
        _resize(group_cache := self.kv_cache.groups[group], min(self._kept, stored) + new_tokens)
        return group_cache

    def settle(self, rejected: int, length: int) -> None:
        """Drop the drafts that a verification has rejected. The text now has `length` cached tokens."""
        for group_cache in self.kv_cache.groups:
            _resize(group_cache, int(group_cache.stored[0]) - rejected)
        self.kv_cache.padding_mask = PaddingMask(1, length)


def draft_pages(
    draft_caches: Sequence[DraftCache | None], full: GroupCache, group: int, new_tokens: Sequence[int]
) -> tuple[PageSpans, PageSpans] | None:
    """Return the keys and values that one group's verification writes. A row without a draft cache has none."""
    heads, stored = full.layers * full.kv_heads, full.stored
    rows = [
        draft_cache and draft_cache.make_room(group, int(stored[row * heads]), new_tokens[row])
        for row, draft_cache in enumerate(draft_caches)
    ]
    if not (present := next(filter(None, rows), None)):
        return None

    def spans(tables: list[PageTable | None], like: PageTable) -> PageSpans:
        first, *rest = (table or PageTable(like.pool, like.layout, heads) for table in tables)
        return (first.join(rest) if rest else first).page_spans()

    return (
        spans([row.keys if row else None for row in rows], present.keys),
        spans([row.values if row else None for row in rows], present.values),
    )


def _resize(group_cache: GroupCache, length: int) -> None:
    """New slots hold zeros."""
    for table in (group_cache.keys, group_cache.values):
        heads, missing = np.arange(len(table.length)), length - int(table.length[0])
        if missing < 0:
            table.truncate(heads, np.full(len(heads), length))
        # A page at a time, which keeps the temporary copies small.
        for count in np.diff([*range(0, missing, table.layout.body.tokens), missing]).tolist():
            zeros = torch.zeros(
                len(heads) * count, table.layout.body.width, dtype=getattr(torch, table.layout.body.kind)
            )
            table.append(heads, np.full(len(heads), count), zeros)
