"""Refuses, before the prefill, a text whose cache would pass `max_bytes` or the device's free memory."""

from collections.abc import Sequence

import numpy as np
import torch

from kvfold.cache.advice import advice
from kvfold.cache.cache import Cache
from kvfold.cache.limits import Limits
from kvfold.cache.sizing import SizeModel
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import CacheFullError
from kvfold.utils.sizes import format_size


def check_generation_fits(cache: Cache, prompt_tokens: int, new_tokens: int) -> None:
    """Raise CacheFullError, naming a recipe that would fit, unless the cache can hold a prompt and its output."""
    if cache.state.auto_recipe:  # it downgrades by itself, and refuses a prompt that its last level cannot hold
        return
    tokens = prompt_tokens + new_tokens - 1  # the last output token is never fed back
    needed, free = predicted_bytes(cache, tokens), _free_bytes(cache) + cache.stats().bytes
    # A replay holds the whole prompt at first, and max_bytes applies only to what it keeps.
    cap = None if cache.recipe.needs_replay else cache.max_bytes
    room = min(free, cap or free)
    if needed <= room:
        return
    limit = f"--max-bytes of {format_size(room)}" if room == cap else f"the {format_size(room)} of memory that is free"
    remedies = "Raise --max-bytes" if room == cap else "Free some memory"
    remedies += ", lower --max-new-tokens" * (predicted_bytes(cache, prompt_tokens) <= room)
    raise CacheFullError(
        f"With {prompt_tokens:,} prompt tokens and up to {new_tokens:,} new ones, the {cache.recipe} cache would take "
        f"{format_size(needed)}, past {limit}. {advice(cache.state.spec, tokens, room, failed=cache.recipe)} "
        f"{remedies}, or shorten the text."
    )


def check_comparison_fits(caches: Sequence[Cache], tokens: int, rows: int) -> None:
    """Raise CacheFullError unless there is memory to hold these caches side by side, each with a copy."""
    needed, free = 2 * sum(predicted_bytes(cache, tokens, rows) for cache in caches), _free_bytes(caches[0])
    if needed > free:
        raise CacheFullError(
            f"Comparing the full cache and the recipes at {rows} x {tokens:,} tokens would take {format_size(needed)}, "
            f"past the {format_size(free)} of memory that is free. Choose a shorter --context, or fewer recipes."
        )


def predicted_bytes(cache: Cache, tokens: int, rows: int = 1) -> int:
    """Return the size that the cache would have after a prefill of `tokens`, as its admission check predicts it."""
    limits, kv_cache = Limits(cache.recipe, cache.max_bytes), cache.state.empty(rows)
    valid = np.ones((rows, tokens), bool)
    budget = limits.budget(kv_cache, np.full(rows, tokens), is_prefill=True)
    limits.place(kv_cache, valid, 0)
    draft_bytes = SizeModel.of_spec(cache.state.spec).draft_cache_bytes(cache.recipe, tokens)
    return limits.bytes_after(kv_cache, valid, 0, budget) + draft_bytes


def _free_bytes(cache: Cache) -> int:
    """Return the free memory of the devices that hold layers. On a GPU, PyTorch's unused reserve counts as free."""
    total = 0
    for device in set(cache.state.spec.devices):
        total += free_memory(str(device))
        if device.type == "cuda":
            total += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return total
