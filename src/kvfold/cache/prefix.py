"""Finds the part of a cache that a new prompt can reuse."""

import numpy as np

from kvfold.cache.contents import Contents
from kvfold.cache.timeline import LIVE, PADDING
from kvfold.cache.token_log import UNKNOWN, are_ids
from kvfold.errors import InputError
from kvfold.pages.indexing import Indices, Mask


def match_prefix(contents: Contents, keys: Indices, mask: Mask) -> tuple[Indices, int]:
    """For each row of the prompt, the cached row that it continues, and how many columns all rows can reuse."""
    length, batch = min(contents.timeline.length, keys.shape[1]), contents.timeline.rows
    cached, marks = contents.origin.token_keys(length), contents.timeline.all_marks()[:, :length]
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


def cut_to_prefix(contents: Contents, rows: Indices, length: int) -> Contents | None:
    """The first columns of these rows, or None if they would keep a trace of the tokens that follow them."""
    prefix = contents.select(rows)
    if length == contents.timeline.length:
        return prefix
    try:
        prefix.crop(contents.timeline.length - length)
    except InputError:  # the older tokens have been evicted, have slid out, or are summed up in a state
        return None
    return prefix if (prefix.origin.plain >= prefix.timeline.live_counts).all() else None
