"""What an engine's recipe means for its requests: how large their caches get, and where they can be cut or resumed."""

import dataclasses
import itertools

import numpy as np
import torch

from kvfold.cache.auto import AutoRecipe
from kvfold.cache.config import KVCacheConfig, Pools
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.limits import Limits, unlimited
from kvfold.cache.model_runner import ModelRunner
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.replay import QUESTION_TOKENS
from kvfold.cache.sizing import SizeModel, check_sized, largest
from kvfold.cache.store.blocks import Blocks
from kvfold.methods.calibration.file import Calibrated
from kvfold.methods.recipe import Recipe
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Mask, all_valid
from kvfold.paging.layout import MAX_TOKENS, PAGE_TOKENS
from kvfold.paging.pool import Pool
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.utils.errors import CacheFullError

_ENDLESS_TOKENS = 1 << 20
_LAST_LEVEL_FOR_BATCHING = Recipe.parse("q4")  # `auto` downgrades no further merely to run more requests at once
_USABLE_SHARE = 0.9  # of the pool, for `auto`


class KVCacheManager:
    """All the contents that it makes share one pool on each device."""

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        chunk_tokens: int,
        spill_dirs: SpillDirs,
        calibration: Calibrated = None,
        *,
        whole_context: bool = False,
    ) -> None:
        """`whole_context` is for a runner that keeps requests apart by `long_from`, and restarts them there."""
        self.recipe, self.limits, scorer = recipe, Limits(recipe, None, is_per_row=True), recipe.scorer
        self.recipe_name = str(recipe)
        check_sized(recipe)
        self.model, self.kv_config = model, KVCacheConfig.of(model, recipe, spill_dirs, calibration)
        self.runner = ModelRunner(model, self.kv_config)
        self._sizer = PagedKVCache(self.kv_config, rows=1)  # empty for good, and in a pool of its own
        self.limits.check_feasible(self._sizer)
        self.renew()
        spec, shape = self.kv_config.spec, Blocks(self._sizer)
        self.size_model = SizeModel.of_spec(spec)
        self.footprint = self.size_model.footprint(recipe)
        self._bytes_by_pages: dict[int, int] = {}
        self.is_lossless = recipe.is_lossless
        """Whether a cache is the same however its tokens were divided into passes."""
        self.grain = 0 if self.is_lossless else chunk_tokens
        self.resumes_anywhere, self._opening, self._step = shape.are_enough, shape.opening, shape.step
        self.resumes_within_prompts = not scorer or (scorer.keep is None and not scorer.needs_replay)
        """Otherwise, what is kept of a prompt's beginning depends on its length."""
        self.context_length = spec.context_length or _ENDLESS_TOKENS
        self.long_from = MAX_TOKENS
        """With `longrope`, a text of this many tokens has other rotary frequencies, for all of its tokens."""
        if spec.rotary_limit and spec.needs_restart and whole_context:
            self.long_from = spec.rotary_limit + 1
        elif spec.rotary_limit:  # a pass that reaches past it would change all the requests in it
            self.context_length = min(self.context_length, spec.rotary_limit)
        self.longest = self.context_length
        """Of a prompt with its reply."""
        if scorer and scorer.budget and self.kv_config.is_endless:
            most_slots = scorer.budget + scorer.slack_for(scorer.budget) + chunk_tokens
            self.longest = _ENDLESS_TOKENS if most_slots <= self.context_length else self.context_length

    def renew(self, homes: Pools | None = None) -> None:
        """Begin new pools, spill files and workers, or move to the given ones."""
        homes = homes or self.kv_config.make_pools()
        self.kv_config = dataclasses.replace(self.kv_config, homes=homes)
        self.pools: list[Pool] = [pool for pool, _ in homes.values()]

    def empty(self, tokens: int = 0) -> PagedKVCache:
        """Return a cache of one row, which spills as it must once it has this many tokens."""
        kv_cache = PagedKVCache(self.kv_config, rows=1)
        self.limits.place_loaded(kv_cache, tokens)
        return kv_cache

    def begin(
        self, kv_cache: PagedKVCache, token_ids: list[int], prompt: int | None = None, deferred: int | None = None
    ) -> ForwardBatch:
        """Begin a pass with a token for each row, or with a chunk of one prompt of `prompt` tokens."""
        valid, quota = self.prepare(kv_cache, len(token_ids) // kv_cache.padding_mask.rows, prompt)
        lengths = None if prompt is None else np.array([prompt])
        return ForwardBatch(kv_cache, valid, quota, token_ids=token_ids, prompt_lengths=lengths, deferred=deferred)

    def prefilled(self, known: int) -> int:
        """How many of a request's tokens are read as a prompt.

        Unless a cache can be cut back with no loss, the last token is decoded. A prompt that comes again then resumes
        from the very state that it had the first time, and gets the same reply.
        """
        return known if self.is_lossless and self.resumes_anywhere else known - 1

    def zipped(self, prompt: int, hit: int | None) -> int:
        """Where a replay compresses a prompt, or 0. It is meant for documents, and must not cut the question.

        After a hit with less than a question's length left, that is at once, so that earlier turns are compressed too.
        """
        if not self.recipe.needs_replay:
            return 0
        return max(prompt - 1 - QUESTION_TOKENS, hit + 1 if hit else 0)

    def cut_point(self, kv_cache: PagedKVCache, tokens: int, prompt: int) -> int:
        """The most tokens, up to these, that a fork of the contents can be cropped to with nothing packed twice."""
        if self.recipe.splits_prompts:
            # The question must have seen everything: as the same question, or as the end of an earlier turn.
            context, plain = self.recipe.context_len(prompt), kv_cache.origin.cacheable_prefix_len[0]
            if plain != context and not plain < tokens == kv_cache.padding_mask.length:
                tokens = min(tokens, context)
        excess = kv_cache.padding_mask.length - tokens
        if not excess:
            return tokens
        if self.recipe.depends_on_passes or kv_cache.states or any(heads.keys.start.any() for heads in kv_cache.groups):
            return 0
        sides = [side for heads in kv_cache.groups for side in (heads.keys, heads.values)]
        if all(not side.layout.residual or tokens >= side.packed.max() for side in sides):
            return tokens
        return tokens - (tokens - self._opening) % self._step if tokens >= self._opening else tokens

    def prepare(self, kv_cache: PagedKVCache, count: int, prompt: int | None) -> tuple[Mask, TokenBudget]:
        """For a pass of `count` tokens a row, out of a prompt of this length if it is reading one."""
        valid = all_valid(kv_cache.padding_mask.rows, count)
        if not (self.recipe.scorer or self.recipe.placement):
            return valid, unlimited(len(valid), prompt is not None)
        lengths = kv_cache.padding_mask.live_counts + count if prompt is None else np.array([prompt])
        self.limits.place(kv_cache, valid, 0)
        return valid, self.limits.quota(kv_cache, lengths, is_prompt=prompt is not None)

    def growth(self, kv_cache: PagedKVCache, count: int, prompt: int | None = None, *, if_alone: bool = False) -> int:
        """The most bytes that such a pass can add. `if_alone` supposes that nothing else holds its pages."""
        if count == 1 and kv_cache.padding_mask.length and kv_cache.decodes_in_place():
            return 0
        valid, quota = self.prepare(kv_cache, count, prompt)
        contested = 0 if if_alone else sum(heads.contested_bytes() for heads in kv_cache.groups)
        return max(self.limits.bytes_after(kv_cache, valid, 0, quota) - kv_cache.nbytes + contested, 0)

    def most_bytes(self, prompt: int, output: int) -> int:
        """The most that a request needs by itself. Any thread may ask."""
        kv_cache, placement = self._sizer.fork(), self.recipe.placement
        if not placement:
            return self._most_bytes(kv_cache, prompt, output)
        sizes = []
        for quota in (0, MAX_TOKENS):
            for spiller in filter(None, (heads.spiller for heads in kv_cache.groups)):
                spiller.quota = quota
            sizes.append(self._most_bytes(kv_cache, prompt, output))
        return min(max(sizes[0], placement.resident_bytes), sizes[1])

    def _most_bytes(self, kv_cache: PagedKVCache, prompt: int, output: int) -> int:
        scorer, tokens = self.recipe.scorer, prompt + output
        # With a scorer, heads may be uneven.
        whole = kv_cache.most_bytes(tokens, tokens + bool(scorer))
        if scorer is None or scorer.needs_replay:
            return whole
        kept = scorer.budget or int(self.footprint.kept_tokens(prompt)[0]) + output + 1
        return min(whole, self.limits.most_bytes(scorer, kv_cache, kept))

    def longest_reply(self, prompt: int, capacity: int, most: int) -> int:
        """-1 if the prompt itself does not fit."""
        if self.most_bytes(prompt, most) <= capacity:
            return most
        return largest(0, most - 1, lambda output: self.most_bytes(prompt, output) <= capacity)

    def bytes_with_spare_page(self, tokens: int) -> int:
        """Return `most_bytes` of a sequence that has `tokens` and grows to the end of a page. Each step may ask."""
        if (pages := tokens // PAGE_TOKENS + 1) not in self._bytes_by_pages:
            self._bytes_by_pages[pages] = self.most_bytes(pages * PAGE_TOKENS, 1)
        return self._bytes_by_pages[pages]


def level_within(model: torch.nn.Module, level: Recipe, capacity: int) -> Recipe | None:
    """Return a level of `auto` with its resident bytes and its budget set for a pool, or None if it has no room."""
    if level.placement:
        level = Recipe(level.format, level.placement.within(capacity // 2))
    if not level.scorer:
        return level
    limits, empty = Limits(level, int(capacity * _USABLE_SHARE)), PagedKVCache(KVCacheConfig.of(model, level), 1)
    try:
        budget = int(limits.quota(empty, empty.padding_mask.live_counts, is_prompt=True).budgets[0])
    except CacheFullError:
        return None
    return Recipe(level.format, dataclasses.replace(level.scorer, budget=budget))


def level_for_load(
    auto: AutoRecipe[KVCacheManager], current: Recipe | None, running: list[int], waiting: list[int], capacity: int
) -> KVCacheManager:
    """Return the level of `auto` for sequences of these lengths. All share one level, so that they decode as a batch.

    It is the first level at which all fit together or, from `q4` on, each fits alone. So a long request that is waiting
    downgrades the running ones no further than to `q4`, and waits for them to finish.
    """
    alone = running or waiting
    batching = list(itertools.takewhile(lambda level: level.recipe != _LAST_LEVEL_FOR_BATCHING, auto.levels))

    def bytes_at(level: KVCacheManager) -> float:
        if level in batching:
            return sum(map(level.bytes_with_spare_page, running + waiting)) / _USABLE_SHARE
        return max(map(level.bytes_with_spare_page, alone))

    return auto.choose(current, bytes_at, capacity)[0] or min(
        auto.levels_from(current), key=lambda level: max(level.most_bytes(tokens, 1) for tokens in alone)
    )
