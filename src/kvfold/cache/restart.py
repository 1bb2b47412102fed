"""Turns a forward pass into one over the whole text, for a `longrope` model that crosses its original length.

Such a model gives every token other rotary frequencies from there on, so no cached key or value is right any more.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.token_log import are_ids
from kvfold.models.hooks import Arguments
from kvfold.paging.indexing import Indices
from kvfold.utils.errors import InputError


def whole_text_arguments(kv_cache: PagedKVCache, keys: Indices, arguments: Arguments) -> Arguments:
    """The inputs of a pass over the cached tokens and then the new ones, for an empty cache."""
    seen, rows = kv_cache.padding_mask.length, np.arange(len(keys)) * kv_cache.padding_mask.rows // len(keys)
    text = np.hstack([kv_cache.origin.token_keys(seen)[rows], keys])
    if not are_ids(text).all():
        raise InputError(
            f"This model changes its rotary frequencies at {kv_cache.kv_config.spec.rotary_limit:,} tokens, so the "
            "whole text must be prefilled again, and the cache does not have all its ids. Pass it to an empty cache."
        )
    device = arguments["input_ids"].device
    mask = arguments.get("attention_mask")
    if mask is None:
        live = np.hstack([kv_cache.padding_mask.all_marks()[rows] == LIVE, np.ones(keys.shape, bool)])
        mask = torch.from_numpy(live).to(device)
    positions = (mask[:, : text.shape[1]].long().cumsum(1) - 1).clamp(min=0)
    given = arguments.get("position_ids")
    positions[:, seen:] = torch.arange(seen, text.shape[1], device=device) if given is None else given
    return {"input_ids": torch.from_numpy(text).to(device), "attention_mask": mask, "position_ids": positions}


def last_tokens(output: Any, length: int, count: int) -> Any:
    """What a model's output over `length` tokens says about the last `count`."""

    def cut(leaf: Any) -> Any:
        return leaf[:, -count:] if isinstance(leaf, Tensor) and leaf.ndim == 3 and leaf.shape[1] == length else leaf

    return tree_map(cut, output)
