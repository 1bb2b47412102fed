"""Finds the part of a cache that a new prompt can reuse."""

import numpy as np

from kvfold.cache.padding import LIVE, PADDING
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.token_log import UNKNOWN, are_ids
from kvfold.paging.indexing import Indices, Mask
from kvfold.utils.errors import InputError


def match_prefix(kv_cache: PagedKVCache, keys: Indices, mask: Mask) -> tuple[Indices, int]:
    """For each row of the prompt, the cached row that it continues, and how many columns all rows can reuse."""
    length, batch = min(kv_cache.padding_mask.length, keys.shape[1]), kv_cache.padding_mask.rows
    cached, marks = kv_cache.origin.token_keys(length), kv_cache.padding_mask.all_marks()[:, :length]
    rows = np.arange(len(keys)) * batch // len(keys)

    def shared(row: int, candidates: Indices) -> Indices:
        is_other = (cached[candidates] != keys[row, :length]) & (cached[candidates] != UNKNOWN)
        differs = (is_other & (marks[candidates] != PADDING)) | (mask[row, :length] & (marks[candidates] != LIVE))
        lengths: Indices = np.where(differs.any(1), differs.argmax(1), length)
        return lengths

    lengths = np.array([shared(row, rows[[row]])[0] for row in range(len(keys))])
    for row in np.flatnonzero(lengths < length).tolist():  # as after beams, or with the rows in another order
        others = shared(row, np.arange(batch))
        if others.max() > lengths[row]:
            rows[row], lengths[row] = others.argmax(), others.max()
        column = lengths[row]
        if column < length and cached[rows[row], column] < UNKNOWN and are_ids(keys[row, column]):
            raise InputError(
                f"Token {column} of the cache came from inputs_embeds, so ids cannot show that this prompt continues "
                "it. Pass the whole prompt as inputs_embeds, or only the new ids with an attention_mask that covers "
                "the cached tokens too. For another text, use a new cache or reset()."
            )
    return rows, int(lengths.min())


def cut_to_prefix(kv_cache: PagedKVCache, rows: Indices, length: int) -> PagedKVCache | None:
    """The first columns of these rows, or None if they would keep a trace of the tokens that follow them."""
    prefix = kv_cache.select(rows)
    if length == kv_cache.padding_mask.length:
        return prefix
    try:
        prefix.crop(kv_cache.padding_mask.length - length)
    except InputError:  # the older tokens have been evicted, have slid out, or are summed up in a state
        return None
    return prefix if (prefix.origin.cacheable_prefix_len >= prefix.padding_mask.live_counts).all() else None
