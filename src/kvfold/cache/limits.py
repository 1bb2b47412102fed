"""Turns a recipe's budget and `max_bytes` into what each pass may keep."""

import bisect
import functools
import math
from dataclasses import dataclass, field

import numpy as np

from kvfold.cache.advice import advice
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.sizing import least_decode_budget
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.recipe import Recipe
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Indices, Mask
from kvfold.paging.layout import MAX_TOKENS
from kvfold.utils.errors import CacheFullError, RecipeError
from kvfold.utils.sizes import format_size

_REPLY_TOKENS = 256  # left free under max_bytes by a replay, which cannot make room later


@dataclass(frozen=True)
class Limits:
    recipe: Recipe
    max_bytes: int | None
    is_per_row: bool = False
    """Whether each row has a placement's resident bytes to itself."""
    _fitted: dict[tuple[int, ...], int] = field(default_factory=dict)

    @property
    def sets_budget(self) -> bool:
        scorer = self.recipe.scorer
        return scorer is not None and scorer.budget is None and scorer.keep is None

    def check_feasible(self, kv_cache: PagedKVCache) -> None:
        scorer = self.recipe.scorer
        if scorer and self.sets_budget:
            if self.recipe.placement:
                raise RecipeError(
                    f"Beside {self.recipe.placement.name}, max_bytes cannot set the size of {scorer.name}. "
                    f"Write {scorer.name}(budget=512) or {scorer.name}(keep=0.25)."
                )
            if self.max_bytes is None:
                raise RecipeError(
                    f"{scorer.name} needs a size. Write {scorer.name}(budget=512) or {scorer.name}(keep=0.25), "
                    "or give the cache a max_bytes."
                )
            try:
                self._fit(scorer, kv_cache, 0, 0)
            except CacheFullError as error:
                raise RecipeError(str(error)) from None

    def place(self, kv_cache: PagedKVCache, valid: Mask, drafts: int) -> None:
        """Settles how much of the cache stays in memory through this pass."""
        if self.recipe.placement:
            resident = min(self.recipe.placement.resident_bytes, self.max_bytes or math.inf)
            resident *= len(valid) if self.is_per_row else 1
            beside = kv_cache.padding_mask.extended(valid).nbytes + kv_cache.unpacked_bytes(drafts) if resident else 0
            kv_cache.fit_in(max(int(resident) - beside, 0), valid.sum(1))

    def place_loaded(self, kv_cache: PagedKVCache, tokens: int) -> None:
        """The same for empty contents that will be given this many tokens in each row, and perhaps their padding."""
        if self.recipe.placement:
            rows, resident = (
                kv_cache.padding_mask.rows,
                min(self.recipe.placement.resident_bytes, self.max_bytes or math.inf),
            )
            kv_cache.fit_in(max(int(resident) - rows * tokens, 0), np.full(rows, tokens))

    def quota(self, kv_cache: PagedKVCache, lengths: Indices, *, is_prompt: bool, set_aside: int = 0) -> TokenBudget:
        """For a pass after which the rows have these lengths, or will have once their prompts have been read."""
        scorer = self.recipe.scorer
        if scorer is None or scorer.needs_replay:
            return unlimited(len(lengths), is_prompt)
        return self.scorer_quota(scorer, kv_cache, lengths, is_prompt=is_prompt, set_aside=set_aside)

    def scorer_quota(
        self, scorer: Scorer, kv_cache: PagedKVCache, lengths: Indices, *, is_prompt: bool, set_aside: int = 0
    ) -> TokenBudget:
        if scorer.keep is None:
            budget = scorer.budget or self._fit(scorer, kv_cache, set_aside, int(lengths.max()))
            return TokenBudget(np.full(len(lengths), float(budget)), is_prompt)
        if scorer.keep < 1 and is_prompt:
            return TokenBudget(scorer.keep * lengths.astype(np.float64), is_prompt, is_share=True)
        if not scorer.continuous:
            return unlimited(len(lengths), is_prompt)
        return TokenBudget(np.maximum(kv_cache.shares, least_decode_budget(scorer)), is_prompt)

    def _fit(self, scorer: Scorer, kv_cache: PagedKVCache, set_aside: int, length: int) -> int:
        """The largest budget that is sure to stay within `max_bytes`."""
        assert self.max_bytes is not None
        once = scorer.needs_replay
        key = kv_cache.padding_mask.rows, set_aside, length if once else 0
        if key not in self._fitted:

            def size(budget: int) -> int:
                if once:
                    return set_aside + kv_cache.most_bytes(
                        budget + _REPLY_TOKENS, max(length, budget) + _REPLY_TOKENS + 1
                    )
                return set_aside + self.most_bytes(scorer, kv_cache, budget)

            least = sum(scorer.protected(0)) + 1
            context = kv_cache.kv_config.spec.context_length if kv_cache.kv_config.is_endless else None
            most = max(3 * context // 4, least) if context else MAX_TOKENS  # a stream needs slots for its next chunk
            fitting = bisect.bisect_right(range(least, most + 1), self.max_bytes, key=size)
            if not fitting:
                raise CacheFullError(
                    f"max_bytes ({self.max_bytes:,}) leaves {self.recipe} no room beyond its {least - 1} protected "
                    f"tokens. A batch of {key[0]} needs at least {size(least):,} bytes."
                )
            self._fitted[key] = least + fitting - 1
        return self._fitted[key]

    def least_bytes(self, kv_cache: PagedKVCache) -> int:
        """With the smallest budget that `max_bytes` could set."""
        assert self.recipe.scorer is not None
        return self.most_bytes(self.recipe.scorer, kv_cache, sum(self.recipe.scorer.protected(0)) + 1)

    def most_bytes(self, scorer: Scorer, kv_cache: PagedKVCache, budget: float) -> int:
        by_head, by_layer = self.recipe.head_allocator, self.recipe.layer_allocator
        tokens = max(math.ceil(budget), sum(scorer.protected(0)), 1) + scorer.slack_for(int(budget)) + bool(by_layer)
        spread = (max(shape.kv_heads for shape in kv_cache.shapes) if by_head else 1) * (2 if by_layer else 1)
        return kv_cache.most_bytes(tokens, tokens * spread)

    def check_pass(
        self, kv_cache: PagedKVCache, valid: Mask, drafts: int, quota: TokenBudget, following: int = 0
    ) -> None:
        """Raises unless the pass is sure to fit. Its advice allows for the `following` tokens of the prompt."""
        if self.max_bytes is not None:
            self.check_size(self.bytes_after(kv_cache, valid, drafts, quota), kv_cache, valid.shape[1] + following)

    def bytes_after(self, kv_cache: PagedKVCache, valid: Mask, drafts: int, quota: TokenBudget) -> int:
        scorer = self.recipe.scorer
        if scorer is None:
            needed = kv_cache.bytes_after(valid, valid.shape[1] - drafts)
        else:
            needed = kv_cache.most_bytes_uncut(valid.sum(1))
            if np.isfinite(quota.budgets).all() and (valid.any(1).all() or not quota.is_share):
                needed = min(needed, self.most_bytes(scorer, kv_cache, float(quota.budgets.max())))
        return needed + kv_cache.padding_mask.extended(valid).nbytes + kv_cache.unpacked_bytes(drafts)

    def make_room(self, kv_cache: PagedKVCache, extra: int, set_aside: int) -> PagedKVCache:
        """Contents that fit with `extra` bytes beside them: these, or a fork that is cut to a smaller budget."""
        if self.sets_budget and self.max_bytes and kv_cache.nbytes + extra > self.max_bytes:
            kv_cache = kv_cache.fork()
            kv_cache.cut(self.quota(kv_cache, kv_cache.padding_mask.live_counts, is_prompt=True, set_aside=set_aside))
        self.check_size(kv_cache.nbytes + extra, kv_cache)
        return kv_cache

    def check_size(self, needed: int, kv_cache: PagedKVCache, new_tokens: int = 0) -> None:
        if self.max_bytes is not None and needed > self.max_bytes:
            tokens, rows = kv_cache.padding_mask.length + new_tokens, kv_cache.padding_mask.rows
            fitting = advice(kv_cache.kv_config.spec, tokens, self.max_bytes, rows=rows, failed=self.recipe)
            raise CacheFullError(
                f"The {self.recipe} cache would grow to {format_size(needed)} ({needed:,} bytes), past max_bytes of "
                f"{format_size(self.max_bytes)}. {fitting} Or raise max_bytes, or shorten the text."
            )


@functools.lru_cache(maxsize=256)
def unlimited(rows: int, is_prompt: bool) -> TokenBudget:
    return TokenBudget(np.full(rows, np.inf), is_prompt)
