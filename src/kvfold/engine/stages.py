"""`auto` in an engine. All requests are at one stage, so that they still decode as one batch."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Self

import torch

from kvfold.cache.auto import stages_for
from kvfold.cache.config import KVCacheConfig
from kvfold.cache.limits import Limits
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.sequence import Sequence
from kvfold.methods.recipe import Recipe
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.utils.errors import CacheFullError

_LEAST_SHARED = Recipe.parse("q4")  # as far as it goes merely to run more requests at once
_USABLE_SHARE = 0.9


class Stages:
    def __init__(self, every: list[KVCacheManager], capacity: int) -> None:
        self.every, self._capacity = every, capacity
        self._size = functools.cache(lambda stage, pages: stage.most_bytes(pages * PAGE_TOKENS, 1))

    @classmethod
    def of(cls, model: torch.nn.Module, auto: Recipe, capacity: int, chunk_tokens: int, spill_dirs: SpillDirs) -> Self:
        every: list[KVCacheManager] = []
        for stage in stages_for(model, auto):
            if stage.placement:
                stage = Recipe(stage.format, stage.placement.within(capacity // 2))
            if stage.scorer:
                limits, empty = (
                    Limits(stage, int(capacity * _USABLE_SHARE)),
                    PagedKVCache(KVCacheConfig.of(model, stage), 1),
                )
                try:
                    budget = int(limits.quota(empty, empty.padding_mask.live_counts, is_prompt=True).budgets[0])
                except CacheFullError:
                    continue
                stage = Recipe(stage.format, dataclasses.replace(stage.scorer, budget=budget))
            every.append(KVCacheManager(model, stage, chunk_tokens, spill_dirs, whole_context=True))
        return cls(every, capacity)

    def _sizes(self, stage: KVCacheManager, jobs: Iterable[Sequence]) -> list[int]:
        """With a page to grow into."""
        return [self._size(stage, len(job.ids) // PAGE_TOKENS + 1) for job in jobs]

    def choose(
        self, current: KVCacheManager, running: list[Sequence], waiting: list[Sequence], *, may_rise: bool
    ) -> KVCacheManager:
        """The first stage at which all fit together, or from 4 bits on each alone.

        A long request that is waiting takes those that run no further down than that. It waits for them to end.
        """
        place, alone = self.every.index(current), running or waiting
        is_shared = all(own.recipe != _LEAST_SHARED for own in self.every[: place * (not may_rise)])
        for stage in (stages := self.every[place * (not may_rise) :]):
            is_shared = is_shared and stage.recipe != _LEAST_SHARED
            needed = sum(self._sizes(stage, running + waiting)) if is_shared else max(self._sizes(stage, alone))
            if needed <= self._capacity * (_USABLE_SHARE if is_shared else 1):
                return stage
        return min(stages, key=lambda stage: max(stage.most_bytes(len(job.ids), 1) for job in alone))
