"""CachedAttention's truncation (arXiv 2403.19708): drops old tokens, and rotates later keys back to close the gap."""

import dataclasses

import numpy as np
import torch

from kvfold.cache.padding import PaddingMask
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.token_log import TokenLog
from kvfold.models.rotary import find_rotaries
from kvfold.paging.indexing import on_device
from kvfold.utils.errors import InputError, UnsupportedModelError


def shifted(
    model: torch.nn.Module, kv_cache: PagedKVCache, empty: PagedKVCache, first: int, count: int
) -> PagedKVCache:
    """Fills `empty` with the contents less their `count` tokens from `first` on."""
    kv_config, length = kv_cache.kv_config, kv_cache.padding_mask.length
    if not all(isinstance(number, int) for number in (first, count)) or not 0 <= first < first + count <= length:
        raise InputError(f"Cannot drop {count!r} tokens after the first {first!r}: the cache holds {length}.")
    if kv_config.recipe.scorer or kv_config.projections or kv_cache.padding_mask.marks is not None:
        raise InputError("shift() needs a cache without a scorer, an X-cache or padding. For a stream, use streaming.")
    if any(heads.evicts for heads in kv_cache.groups):
        raise InputError(f"shift() needs a cache that holds every token, and {kv_config.recipe} does not.")
    if kv_config.grouping.transforms or any(group.sides for group in kv_config.grouping.groups):
        raise InputError(f"shift() needs keys as the model made them, and {kv_config.recipe} stores them otherwise.")
    if kv_config.spec.rotary_limit is not None:
        raise UnsupportedModelError("Keys cannot be shifted when the rotary frequencies change with the length.")
    rotaries, kept = find_rotaries(model), np.delete(np.arange(length), slice(first, first + count))
    for (layer, heads, numbers), (_, new, _) in zip(kv_cache.layers(), empty.layers(), strict=True):
        visible = kept[max(len(kept) + 1 - heads.window, 0) :] if heads.window else kept
        if len(visible) and visible[0] < heads.keys.start[numbers].max():
            raise InputError(
                f"Cannot drop {count} tokens: a sliding layer would need older ones that it has let go of."
            )
        for head in numbers[: len(numbers) * bool(len(kept))].tolist():
            device, dtype = heads.keys.pool.device, getattr(torch, kv_config.spec.layers[layer].head.dtype)
            keys, values = (
                torch.zeros(len(kept), side.layout.body.width, device=device) for side in (heads.keys, heads.values)
            )
            if len(visible):
                owners, moves = np.full_like(visible, head), on_device(np.where(visible < first, 0, -count), device)
                keys[-len(visible) :] = rotaries[layer].rotate(heads.keys.read(owners, visible), moves)
                values[-len(visible) :] = heads.values.read(owners, visible)
                # What slides out at once shares pages with what stays, and must not widen their ranges.
                keys[: -len(visible)] = keys[-len(visible)].clone()
            new.append(np.array([head]), np.array([len(kept)]), keys.to(dtype), values.to(dtype))
    empty.padding_mask, empty.states = PaddingMask(kv_cache.padding_mask.rows, len(kept)), kv_cache.states
    plain = np.where(
        kv_cache.origin.cacheable_prefix_len >= length,
        kv_cache.origin.cacheable_prefix_len,
        np.minimum(kv_cache.origin.cacheable_prefix_len, first),
    )
    tokens = TokenLog.of(kv_cache.origin.token_keys(length)[:, kept])
    empty.origin = dataclasses.replace(kv_cache.origin, cacheable_prefix_len=plain, is_shifted=True, tokens=tokens)
    return empty
