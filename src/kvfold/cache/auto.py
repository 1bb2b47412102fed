"""The stages of `auto`: which one fits, and how a cache's tokens get there."""

import contextlib
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.groups import check_suits
from kvfold.cache.limits import Limits
from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import describe
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.indexing import Indices, Mask, ranges
from kvfold.paging.page_table import PageTable
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.utils.errors import CacheFullError, RecipeError
from kvfold.utils.sizes import format_size


def stages_for(model: torch.nn.Module, auto: Recipe) -> list[Recipe]:
    """Those that suit the model."""
    spec, stages = describe(model), []
    for stage in map(Recipe.parse, auto.format.levels):
        with contextlib.suppress(RecipeError):
            check_suits(stage, spec)
            stages.append(stage)
    return stages


class AutoRecipe:
    def __init__(self, recipe: Recipe, stages: list[KVCacheConfig]) -> None:
        self.recipe, self.stages = recipe, stages
        self._limits: dict[tuple[Recipe, int], Limits] = {}

    @classmethod
    def of(cls, model: torch.nn.Module, recipe: Recipe, spill_dirs: SpillDirs) -> Self | None:
        if not recipe.format.levels:
            return None
        return cls(recipe, [KVCacheConfig.of(model, stage, spill_dirs) for stage in stages_for(model, recipe)])

    def limits(self, stage: KVCacheConfig, max_bytes: int) -> Limits:
        return self._limits.setdefault((stage.recipe, max_bytes), Limits(stage.recipe, max_bytes))

    def choose(self, kv_cache: PagedKVCache, valid: Mask, drafts: int, max_bytes: int) -> KVCacheConfig:
        """The first stage, from the contents' own on, with room for these tokens too."""
        first = (
            [own.recipe for own in self.stages].index(kv_cache.kv_config.recipe) if kv_cache.padding_mask.length else 0
        )
        needs = []
        for stage in self.stages[first:]:
            held, added, limits = kv_cache, valid, self.limits(stage, max_bytes)
            if stage is not kv_cache.kv_config:
                held, added = (
                    PagedKVCache(stage, len(valid)),
                    np.hstack([kv_cache.padding_mask.all_marks() == LIVE, valid]),
                )
            aside = held.padding_mask.extended(added).nbytes + held.unpacked_bytes(drafts)
            try:
                quota = limits.quota(
                    held, held.padding_mask.live_counts + added.sum(1), is_prompt=True, set_aside=aside
                )
            except CacheFullError:
                needs.append(aside + limits.least_bytes(held))
                continue
            limits.place(held, added, drafts)
            needs.append(limits.bytes_after(held, added, drafts, quota))
            if needs[-1] <= max_bytes:
                return stage
        raise CacheFullError(
            f"At its smallest, {self.recipe} would grow to {format_size(min(needs))} ({min(needs):,} bytes), past "
            f"max_bytes of {format_size(max_bytes)}. Raise max_bytes, or shorten the text."
        )


def move_tokens(kv_cache: PagedKVCache, empty: PagedKVCache, limits: Limits) -> PagedKVCache:
    """Fills `empty` with all that the contents hold, and cuts it to its budget.

    Each layer is freed once it has been copied, unless a disk or a GPU could fail it halfway.
    """
    kv_cache.wait_for(None)
    kv_cache.check_intact()
    if not kv_cache.padding_mask.length:
        return empty
    _check_ranges(kv_cache, empty)
    empty.padding_mask, empty.origin = (
        kv_cache.padding_mask,
        kv_cache.origin.cacheable_up_to(0),
    )  # no other text would end up so
    empty.states = kv_cache.states
    kv_cache.is_intact = bool(empty.kv_config.recipe.placement) or empty.kv_config.spec.is_on_gpu
    for (layer, old, numbers), (_, new, _) in zip(kv_cache.layers(), empty.layers(), strict=True):
        dtype = getattr(torch, kv_cache.kv_config.spec.layers[layer].head.dtype)
        for heads in numbers.reshape(-1, old.kv_heads):
            _copy_heads(old, new, heads, dtype)
        for side in () if kv_cache.is_intact else (old.keys, old.values):
            side.clear(numbers, side.sinks[numbers])
    if empty.kv_config.recipe.scorer:
        empty.cut(
            limits.quota(empty, empty.padding_mask.live_counts, is_prompt=True, set_aside=empty.padding_mask.nbytes)
        )
    return empty


def _check_ranges(kv_cache: PagedKVCache, empty: PagedKVCache) -> None:
    """Raises if the next stage narrows numbers that this one did not, and cannot hold them."""
    before, after = kv_cache.kv_config.ranges, empty.kv_config.ranges
    for layer, heads, numbers in kv_cache.layers():
        old_group, new_group = kv_cache.places[layer][0], empty.places[layer][0]
        for side, stream in enumerate((heads.keys, heads.values)):
            if before.limits[old_group][side] is not None or after.limits[new_group][side] is None:
                continue
            for head in numbers[stream.length[numbers] > 0]:
                peaks = _every_token(stream, np.array([head])).abs().amax(0, keepdim=True)
                after.check(new_group, side, [layer], peaks.cpu().numpy())


def _copy_heads(old: GroupCache, new: GroupCache, heads: Indices, dtype: torch.dtype) -> None:
    length = old.keys.length[heads]
    if length.any():
        new.append(heads, length, *(_every_token(side, heads).to(dtype) for side in (old.keys, old.values)))
    new.evicted[heads] = old.evicted[heads]
    if old.written_positions and (counts := old.written_positions.length[heads]).any():
        owners, indices = ranges(np.zeros_like(counts), counts)
        new.write_positions().append(heads, counts, old.written_positions.read_body(heads[owners], indices))


def _every_token(side: PageTable, heads: Indices) -> Tensor:
    """The first that is in view stands in for those that have slid out, and so widens no page's range."""
    start, length = side.start[heads], side.length[heads]
    owners, indices = ranges(np.zeros_like(heads), length)
    if (length > start).all():
        return side.read(heads[owners], np.maximum(indices, start[owners]))
    return torch.zeros(len(owners), side.layout.body.width, device=side.pool.device)
