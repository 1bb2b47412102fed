"""`auto`, for `Cache` and `Engine` alike: its levels, the choice of one that fits, and the downgrade to it."""

import contextlib
import math
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.groups import check_model_support
from kvfold.cache.limits import Limits
from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import describe
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.indexing import Indices, Mask, ranges
from kvfold.paging.page_table import PageTable
from kvfold.utils.errors import CacheFullError, RecipeError
from kvfold.utils.sizes import format_size


class _HasRecipe(Protocol):
    @property
    def recipe(self) -> Recipe: ...


Level = TypeVar("Level", bound=_HasRecipe)


class AutoRecipe(Generic[Level]):
    """The levels of `auto` that suit a model, from the least lossy to the smallest.

    A level is whatever its user makes caches from: a `KVCacheConfig` in a `Cache`, and a `KVCacheManager` in an engine.
    """

    def __init__(self, recipe: Recipe, levels: list[Level]) -> None:
        self.recipe, self.levels = recipe, levels
        self._limits: dict[tuple[Recipe, int], Limits] = {}

    @classmethod
    def of(cls, model: torch.nn.Module, recipe: Recipe, make_level: Callable[[Recipe], Level | None]) -> Self | None:
        """Return None unless the recipe is `auto`. `make_level` may return None to leave a level out."""
        if not recipe.format.levels:
            return None
        spec, suitable = describe(model), []
        for candidate in map(Recipe.parse, recipe.format.levels):
            with contextlib.suppress(RecipeError):
                check_model_support(candidate, spec)
                suitable.append(candidate)
        return cls(recipe, [level for candidate in suitable if (level := make_level(candidate))])

    def limits(self, level: Level, max_bytes: int) -> Limits:
        return self._limits.setdefault((level.recipe, max_bytes), Limits(level.recipe, max_bytes))

    def levels_from(self, current: Recipe | None) -> list[Level]:
        """Return the level with this recipe and those that it can be downgraded to, or with None, all levels."""
        return self.levels[[level.recipe for level in self.levels].index(current) if current else 0 :]

    def choose(
        self, current: Recipe | None, bytes_at: Callable[[Level], float], capacity: int
    ) -> tuple[Level | None, float]:
        """Return the first of `levels_from(current)` that fits `capacity`, or None, and the fewest bytes seen."""
        least = math.inf
        for level in self.levels_from(current):
            if (least := min(least, bytes_at(level))) <= capacity:
                return level, least
        return None, least


def level_for_pass(
    auto: AutoRecipe[KVCacheConfig], kv_cache: PagedKVCache, valid: Mask, drafts: int, max_bytes: int
) -> KVCacheConfig:
    """Return the best level at which one cache has room for the `valid` new tokens, or raise CacheFullError."""

    def bytes_at(level: KVCacheConfig) -> int:
        held, added, limits = kv_cache, valid, auto.limits(level, max_bytes)
        if level is not kv_cache.kv_config:
            held, added = PagedKVCache(level, len(valid)), np.hstack([kv_cache.padding_mask.all_marks() == LIVE, valid])
        aside = held.padding_mask.extended(added).nbytes + held.unpacked_bytes(drafts)
        try:
            budget = limits.budget(
                held, held.padding_mask.live_counts + added.sum(1), is_prefill=True, reserved_bytes=aside
            )
        except CacheFullError:
            return aside + limits.least_bytes(held)
        limits.place(held, added, drafts)
        return limits.bytes_after(held, added, drafts, budget)

    level, least = auto.choose(kv_cache.kv_config.recipe if kv_cache.padding_mask.length else None, bytes_at, max_bytes)
    if level is None:
        raise CacheFullError(
            f"At its smallest, {auto.recipe} would grow to {format_size(least)} ({least:,} bytes), past "
            f"max_bytes of {format_size(max_bytes)}. Raise max_bytes, or shorten the text."
        )
    return level


def move_tokens(kv_cache: PagedKVCache, empty: PagedKVCache, limits: Limits) -> PagedKVCache:
    """Downgrade a cache: requantise all its tokens into `empty`, cut that to its budget, and return it.

    Each layer of `kv_cache` is freed once it has been copied, unless a disk or a GPU could fail the copy halfway.
    """
    kv_cache.wait_for(None)
    kv_cache.check_intact()
    if not kv_cache.padding_mask.length:
        return empty
    _check_ranges(kv_cache, empty)
    empty.padding_mask, empty.provenance = (
        kv_cache.padding_mask,
        kv_cache.provenance.cacheable_up_to(0),
    )  # a prefill would not give these pages, so none may be shared
    empty.states = kv_cache.states
    kv_cache.is_intact = bool(empty.kv_config.recipe.placement) or empty.kv_config.spec.is_on_gpu
    for (layer, old, layer_heads), (_, new, _) in zip(kv_cache.layers(), empty.layers(), strict=True):
        dtype = getattr(torch, kv_cache.kv_config.spec.layers[layer].head.dtype)
        for heads in layer_heads.reshape(-1, old.kv_heads):
            _copy_heads(old, new, heads, dtype)
        for page_table in () if kv_cache.is_intact else (old.keys, old.values):
            page_table.clear(layer_heads, page_table.sinks[layer_heads])
    if empty.kv_config.recipe.scorer:
        empty.cut(
            limits.budget(
                empty, empty.padding_mask.live_counts, is_prefill=True, reserved_bytes=empty.padding_mask.nbytes
            )
        )
    return empty


def _check_ranges(kv_cache: PagedKVCache, empty: PagedKVCache) -> None:
    """Raise if the new level stores in 16 bits what the old one did not, and the values are out of range."""
    before, after = kv_cache.kv_config.range_limits, empty.kv_config.range_limits
    for layer, group_cache, heads in kv_cache.layers():
        old_group, new_group = kv_cache.places[layer][0], empty.places[layer][0]
        for side, page_table in enumerate((group_cache.keys, group_cache.values)):
            if before.limits[old_group][side] is not None or after.limits[new_group][side] is None:
                continue
            for head in heads[page_table.length[heads] > 0]:
                peaks = _all_tokens(page_table, np.array([head])).abs().amax(0, keepdim=True)
                after.check(new_group, side, [layer], peaks.cpu().numpy())


def _copy_heads(old: GroupCache, new: GroupCache, heads: Indices, dtype: torch.dtype) -> None:
    length = old.keys.length[heads]
    if length.any():
        new.append(heads, length, *(_all_tokens(page_table, heads).to(dtype) for page_table in (old.keys, old.values)))
    new.evicted[heads] = old.evicted[heads]
    if old.written_positions and (counts := old.written_positions.length[heads]).any():
        owners, indices = ranges(np.zeros_like(counts), counts)
        new.write_positions().append(heads, counts, old.written_positions.read_body(heads[owners], indices))


def _all_tokens(page_table: PageTable, heads: Indices) -> Tensor:
    """Return all the heads' tokens. The first visible one stands in for those that slid out, to widen no range."""
    start, length = page_table.start[heads], page_table.length[heads]
    owners, indices = ranges(np.zeros_like(heads), length)
    if (length > start).all():
        return page_table.read(heads[owners], np.maximum(indices, start[owners]))
    return torch.zeros(len(owners), page_table.layout.body.width, device=page_table.pool.device)
