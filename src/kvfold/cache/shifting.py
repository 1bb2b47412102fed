"""CachedAttention's truncation (arXiv 2403.19708): drops old tokens, and rotates later keys back to close the gap."""

import dataclasses

import numpy as np
import torch

from kvfold.cache.contents import Contents
from kvfold.cache.timeline import Timeline
from kvfold.cache.token_log import TokenLog
from kvfold.errors import InputError, UnsupportedModelError
from kvfold.models.rotary import find_rotaries
from kvfold.pages.indexing import on_device


def shifted(model: torch.nn.Module, contents: Contents, empty: Contents, first: int, count: int) -> Contents:
    """Fills `empty` with the contents less their `count` tokens from `first` on."""
    blueprint, length = contents.blueprint, contents.timeline.length
    if not all(isinstance(number, int) for number in (first, count)) or not 0 <= first < first + count <= length:
        raise InputError(f"Cannot drop {count!r} tokens after the first {first!r}: the cache holds {length}.")
    if blueprint.recipe.scorer or blueprint.projections or contents.timeline.marks is not None:
        raise InputError("shift() needs a cache without a scorer, an X-cache or padding. For a stream, use streaming.")
    if any(heads.evicts for heads in contents.groups):
        raise InputError(f"shift() needs a cache that holds every token, and {blueprint.recipe} does not.")
    if blueprint.arrangement.adapters or any(group.sides for group in blueprint.arrangement.groups):
        raise InputError(f"shift() needs keys as the model made them, and {blueprint.recipe} stores them otherwise.")
    if blueprint.spec.rotary_limit is not None:
        raise UnsupportedModelError("Keys cannot be shifted when the rotary frequencies change with the length.")
    rotaries, kept = find_rotaries(model), np.delete(np.arange(length), slice(first, first + count))
    for (layer, heads, numbers), (_, new, _) in zip(contents.layers(), empty.layers(), strict=True):
        visible = kept[max(len(kept) + 1 - heads.window, 0) :] if heads.window else kept
        if len(visible) and visible[0] < heads.keys.start[numbers].max():
            raise InputError(
                f"Cannot drop {count} tokens: a sliding layer would need older ones that it has let go of."
            )
        for head in numbers[: len(numbers) * bool(len(kept))].tolist():
            device, dtype = heads.keys.pool.device, getattr(torch, blueprint.spec.layers[layer].head.dtype)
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
    empty.timeline, empty.states = Timeline(contents.timeline.rows, len(kept)), contents.states
    plain = np.where(contents.origin.plain >= length, contents.origin.plain, np.minimum(contents.origin.plain, first))
    tokens = TokenLog.of(contents.origin.token_keys(length)[:, kept])
    empty.origin = dataclasses.replace(contents.origin, plain=plain, is_shifted=True, tokens=tokens)
    return empty
