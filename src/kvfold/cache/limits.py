"""Turns a recipe's budget and `max_bytes` into what each pass may keep."""

import bisect
import functools
import math
from dataclasses import dataclass, field

import numpy as np

from kvfold.cache.contents import Contents
from kvfold.errors import CacheFullError, RecipeError
from kvfold.eviction import KVzip, Scorer
from kvfold.eviction.budget import Quota
from kvfold.pages.indexing import Indices, Mask
from kvfold.pages.layout import MAX_TOKENS, PAGE_TOKENS
from kvfold.planning.advice import advice
from kvfold.recipe import Recipe
from kvfold.sizes import format_size

_REPLY_TOKENS = 256  # left free under max_bytes by kvzip, which cannot make room later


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

    def check_feasible(self, contents: Contents) -> None:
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
                self._fit(scorer, contents, 0, 0)
            except CacheFullError as error:
                raise RecipeError(str(error)) from None

    def place(self, contents: Contents, valid: Mask, drafts: int) -> None:
        """Settles how much of the cache stays in memory through this pass."""
        if self.recipe.placement:
            resident = min(self.recipe.placement.resident_bytes, self.max_bytes or math.inf)
            resident *= len(valid) if self.is_per_row else 1
            beside = contents.timeline.extended(valid).nbytes + contents.unpacked_bytes(drafts) if resident else 0
            contents.fit_in(max(int(resident) - beside, 0), valid.sum(1))

    def place_loaded(self, contents: Contents, tokens: int) -> None:
        """The same for empty contents that will be given this many tokens in each row, and perhaps their padding."""
        if self.recipe.placement:
            rows, resident = (
                contents.timeline.rows,
                min(self.recipe.placement.resident_bytes, self.max_bytes or math.inf),
            )
            contents.fit_in(max(int(resident) - rows * tokens, 0), np.full(rows, tokens))

    def quota(self, contents: Contents, lengths: Indices, *, is_prompt: bool, set_aside: int = 0) -> Quota:
        """For a pass after which the rows have these lengths, or will have once their prompts have been read."""
        scorer = self.recipe.scorer
        if scorer is None or isinstance(scorer, KVzip):
            return unlimited(len(lengths), is_prompt)
        return self.scorer_quota(scorer, contents, lengths, is_prompt=is_prompt, set_aside=set_aside)

    def scorer_quota(
        self, scorer: Scorer, contents: Contents, lengths: Indices, *, is_prompt: bool, set_aside: int = 0
    ) -> Quota:
        if scorer.keep is None:
            budget = scorer.budget or self._fit(scorer, contents, set_aside, int(lengths.max()))
            return Quota(np.full(len(lengths), float(budget)), is_prompt)
        if scorer.keep < 1 and is_prompt:
            return Quota(scorer.keep * lengths.astype(np.float64), is_prompt, is_share=True)
        if not scorer.continuous:
            return unlimited(len(lengths), is_prompt)
        # The share of a short prompt would leave a reply nothing but the protected tokens.
        return Quota(np.maximum(contents.shares, sum(scorer.protected(0)) + PAGE_TOKENS), is_prompt)

    def _fit(self, scorer: Scorer, contents: Contents, set_aside: int, length: int) -> int:
        """The largest budget that is sure to stay within `max_bytes`."""
        assert self.max_bytes is not None
        once = isinstance(scorer, KVzip)
        key = contents.timeline.rows, set_aside, length if once else 0
        if key not in self._fitted:

            def size(budget: int) -> int:
                if once:
                    return set_aside + contents.most_bytes(
                        budget + _REPLY_TOKENS, max(length, budget) + _REPLY_TOKENS + 1
                    )
                return set_aside + self.most_bytes(scorer, contents, budget)

            least = sum(scorer.protected(0)) + 1
            context = contents.blueprint.spec.context_length if contents.blueprint.is_endless else None
            most = max(3 * context // 4, least) if context else MAX_TOKENS  # a stream needs slots for its next chunk
            fitting = bisect.bisect_right(range(least, most + 1), self.max_bytes, key=size)
            if not fitting:
                raise CacheFullError(
                    f"max_bytes ({self.max_bytes:,}) leaves {self.recipe} no room beyond its {least - 1} protected "
                    f"tokens. A batch of {key[0]} needs at least {size(least):,} bytes."
                )
            self._fitted[key] = least + fitting - 1
        return self._fitted[key]

    def least_bytes(self, contents: Contents) -> int:
        """With the smallest budget that `max_bytes` could set."""
        assert self.recipe.scorer is not None
        return self.most_bytes(self.recipe.scorer, contents, sum(self.recipe.scorer.protected(0)) + 1)

    def most_bytes(self, scorer: Scorer, contents: Contents, budget: float) -> int:
        by_head, by_layer = self.recipe.head_allocator, self.recipe.layer_allocator
        tokens = max(math.ceil(budget), sum(scorer.protected(0)), 1) + scorer.slack_for(int(budget)) + bool(by_layer)
        spread = (max(shape.kv_heads for shape in contents.shapes) if by_head else 1) * (2 if by_layer else 1)
        return contents.most_bytes(tokens, tokens * spread)

    def check_pass(self, contents: Contents, valid: Mask, drafts: int, quota: Quota, following: int = 0) -> None:
        """Raises unless the pass is sure to fit. Its advice allows for the `following` tokens of the prompt."""
        if self.max_bytes is not None:
            self.check_size(self.bytes_after(contents, valid, drafts, quota), contents, valid.shape[1] + following)

    def bytes_after(self, contents: Contents, valid: Mask, drafts: int, quota: Quota) -> int:
        scorer = self.recipe.scorer
        if scorer is None:
            needed = contents.bytes_after(valid, valid.shape[1] - drafts)
        else:
            needed = contents.most_bytes_uncut(valid.sum(1))
            if np.isfinite(quota.budgets).all() and (valid.any(1).all() or not quota.is_share):
                needed = min(needed, self.most_bytes(scorer, contents, float(quota.budgets.max())))
        return needed + contents.timeline.extended(valid).nbytes + contents.unpacked_bytes(drafts)

    def make_room(self, contents: Contents, extra: int, set_aside: int) -> Contents:
        """Contents that fit with `extra` bytes beside them: these, or a fork that is cut to a smaller budget."""
        if self.sets_budget and self.max_bytes and contents.nbytes + extra > self.max_bytes:
            contents = contents.fork()
            contents.cut(self.quota(contents, contents.timeline.live_counts, is_prompt=True, set_aside=set_aside))
        self.check_size(contents.nbytes + extra, contents)
        return contents

    def check_size(self, needed: int, contents: Contents, new_tokens: int = 0) -> None:
        if self.max_bytes is not None and needed > self.max_bytes:
            tokens, rows = contents.timeline.length + new_tokens, contents.timeline.rows
            fitting = advice(contents.blueprint.spec, tokens, self.max_bytes, rows=rows, failed=self.recipe)
            raise CacheFullError(
                f"The {self.recipe} cache would grow to {format_size(needed)} ({needed:,} bytes), past max_bytes of "
                f"{format_size(self.max_bytes)}. {fitting} Or raise max_bytes, or shorten the text."
            )


@functools.lru_cache(maxsize=256)
def unlimited(rows: int, is_prompt: bool) -> Quota:
    return Quota(np.full(rows, np.inf), is_prompt)
