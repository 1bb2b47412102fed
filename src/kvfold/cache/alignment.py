"""Aligns a forward pass or a prompt with the cached tokens: checks, prefix matching and restarts.

transformers does not check that a pass continues its cache, and gives wrong logits if it does not.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from kvfold.cache.padding import LIVE, PADDING
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.provenance import UNKNOWN, are_ids
from kvfold.models.hf_attention import PassShape
from kvfold.models.hooks import Arguments
from kvfold.paging.indexing import Indices, Mask
from kvfold.utils.errors import InputError


def starts_over(past_length: int, tokens: PassShape, positions: Tensor | None, *, assisted: bool) -> bool:
    """Return whether the pass feeds the whole text again from position 0, as at the start of assisted decoding."""
    mask = tokens.attention_mask
    if assisted and positions is None and mask is None and past_length > tokens.count:
        raise InputError(
            f"The cache holds {past_length} tokens, and assisted decoding got fewer. Use a new cache or reset()."
        )
    if not 0 < past_length <= tokens.count or (mask is not None and mask.shape[1] != tokens.count):
        return False
    return assisted if positions is None else not positions[:, 0].any()


def align(kv_cache: PagedKVCache, tokens: PassShape, positions: Tensor | None) -> tuple[PagedKVCache, Mask]:
    """Return the cache with the pass's rows and attention mask applied, and which new tokens are not padding.

    `kv_cache` does not change. Raises InputError if the pass does not continue it.
    """
    rows, past_length = kv_cache.padding_mask.rows, kv_cache.padding_mask.length
    if tokens.rows != rows:
        if past_length and tokens.rows % rows:
            raise InputError(
                f"The cache holds {rows} sequences, but the input has {tokens.rows}. "
                "Use a new cache, or choose rows with batch_select_indices()."
            )
        # Beams and num_return_sequences repeat each input row, and leave a filled cache as it is.
        kv_cache = kv_cache.select(np.arange(tokens.rows) * rows // tokens.rows)
    valid = np.ones((tokens.rows, tokens.count), bool)
    if tokens.attention_mask is not None:
        mask = tokens.attention_mask.cpu().numpy()
        if mask.ndim != 2 or len(mask) != tokens.rows or mask.shape[1] < past_length + tokens.count:
            raise InputError(
                f"The attention_mask is {tuple(mask.shape)}, but must cover {tokens.rows} rows of the {past_length} "
                f"cached tokens and the {tokens.count} new ones. For a prompt that starts afresh, use a new cache or "
                "reset()."
            )
        valid = mask[:, past_length : past_length + tokens.count].copy()
        kv_cache = _masked(kv_cache, mask[:, :past_length])
    if past_length and positions is not None and tokens.count > 1:
        _check_positions(kv_cache, valid, positions)
    return kv_cache, valid


def checked_input(
    input_ids: Tensor | Sequence[int], attention_mask: Tensor | None, chunk_size: int, model: PreTrainedModel
) -> tuple[Tensor, Mask]:
    """Check the arguments of `prefill`. Return ids [rows, tokens] on the model's device, and which are not padding."""
    try:
        ids = torch.atleast_2d(torch.as_tensor(input_ids))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"prefill() takes token ids, not {type(input_ids).__name__}. Tokenise the text first."
        ) from None
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or ids.dtype == torch.bool:
        raise InputError(f"prefill() takes integer ids [rows, tokens], not {ids.dtype} of shape {tuple(ids.shape)}.")
    valid = (
        np.ones(ids.shape, bool)
        if attention_mask is None
        else np.atleast_2d(torch.as_tensor(attention_mask).bool().cpu())
    )
    if valid.shape != ids.shape:
        raise InputError(f"The attention_mask is {valid.shape}, but input_ids are {tuple(ids.shape)}.")
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise InputError(f"chunk_size must be a whole number of at least 1, not {chunk_size!r}.")
    return ids.to(model.device, torch.long), valid


def _masked(kv_cache: PagedKVCache, past_mask: Mask) -> PagedKVCache:
    """Return the cache without the tokens that `past_mask` newly hides. That is a fork if there are any."""
    live = kv_cache.padding_mask.all_marks() == LIVE
    if (past_mask == live).all():
        return kv_cache
    if (past_mask & ~live).any():
        raise InputError(
            "The attention_mask shows tokens that were masked earlier, which the cache has not kept. "
            "Keep the zeros of the earlier mask, or use a new cache."
        )
    kv_cache = kv_cache.fork()
    kv_cache.hide(live & ~past_mask)
    return kv_cache


def _check_positions(kv_cache: PagedKVCache, valid: Mask, positions: Tensor) -> None:
    first_positions = np.broadcast_to(positions.cpu().numpy(), valid.shape)[np.arange(len(valid)), valid.argmax(1)]
    past_lengths = kv_cache.padding_mask.live_counts
    for row in np.flatnonzero((first_positions < past_lengths) & valid.any(1)):
        raise InputError(
            f"The input starts at position {first_positions[row]}, but the cache already holds {past_lengths[row]} "
            "tokens. Pass the cached text and at least one more token. For another text, use a new cache or reset()."
        )


def match_prefix(kv_cache: PagedKVCache, token_keys: Indices, mask: Mask) -> tuple[Indices, int]:
    """Return the cached row that each row of the prompt continues, and how many columns all rows can reuse."""
    length, cached_rows = min(kv_cache.padding_mask.length, token_keys.shape[1]), kv_cache.padding_mask.rows
    cached, marks = kv_cache.provenance.token_keys(length), kv_cache.padding_mask.all_marks()[:, :length]
    rows = np.arange(len(token_keys)) * cached_rows // len(token_keys)

    def match_lengths(row: int, candidates: Indices) -> Indices:
        is_other_token = (cached[candidates] != token_keys[row, :length]) & (cached[candidates] != UNKNOWN)
        differs = (is_other_token & (marks[candidates] != PADDING)) | (mask[row, :length] & (marks[candidates] != LIVE))
        lengths: Indices = np.where(differs.any(1), differs.argmax(1), length)
        return lengths

    lengths = np.array([match_lengths(row, rows[[row]])[0] for row in range(len(token_keys))])
    for row in np.flatnonzero(lengths < length).tolist():  # as after beams, or with the rows in another order
        all_lengths = match_lengths(row, np.arange(cached_rows))
        if all_lengths.max() > lengths[row]:
            rows[row], lengths[row] = all_lengths.argmax(), all_lengths.max()
        column = lengths[row]
        if column < length and cached[rows[row], column] < UNKNOWN and are_ids(token_keys[row, column]):
            raise InputError(
                f"Token {column} of the cache came from inputs_embeds, so ids cannot show that this prompt continues "
                "it. Pass the whole prompt as inputs_embeds, or only the new ids with an attention_mask that covers "
                "the cached tokens too. For another text, use a new cache or reset()."
            )
    return rows, int(lengths.min())


def cut_to_prefix(kv_cache: PagedKVCache, rows: Indices, length: int) -> PagedKVCache | None:
    """Return a cache of the first `length` columns of `rows`, or None if later tokens would leave a trace in it."""
    prefix = kv_cache.select(rows)
    if length == kv_cache.padding_mask.length:
        return prefix
    try:
        prefix.crop(kv_cache.padding_mask.length - length)
    except InputError:  # the older tokens have been evicted, have slid out, or are summed up in a state
        return None
    return prefix if (prefix.provenance.cacheable_prefix_len >= prefix.padding_mask.live_counts).all() else None


def whole_text_arguments(kv_cache: PagedKVCache, token_keys: Indices, arguments: Arguments) -> Arguments:
    """Return the model's arguments for prefilling the cached tokens and then the new ones into an empty cache.

    A `longrope` model that crosses its original length gives every token other rotary frequencies, so no cached key or
    value is valid any more.
    """
    past_length, rows = (
        kv_cache.padding_mask.length,
        np.arange(len(token_keys)) * kv_cache.padding_mask.rows // len(token_keys),
    )
    text = np.hstack([kv_cache.provenance.token_keys(past_length)[rows], token_keys])
    if not are_ids(text).all():
        raise InputError(
            f"This model changes its rotary frequencies at {kv_cache.kv_config.spec.rotary_limit:,} tokens, so the "
            "whole text must be prefilled again, and the cache does not have all its ids. Pass it to an empty cache."
        )
    device = arguments["input_ids"].device
    mask = arguments.get("attention_mask")
    if mask is None:
        live = np.hstack([kv_cache.padding_mask.all_marks()[rows] == LIVE, np.ones(token_keys.shape, bool)])
        mask = torch.from_numpy(live).to(device)
    positions = (mask[:, : text.shape[1]].long().cumsum(1) - 1).clamp(min=0)
    given_positions = arguments.get("position_ids")
    positions[:, past_length:] = (
        torch.arange(past_length, text.shape[1], device=device) if given_positions is None else given_positions
    )
    return {"input_ids": torch.from_numpy(text).to(device), "attention_mask": mask, "position_ids": positions}


def last_tokens(output: Any, length: int, count: int) -> Any:
    """Trim a model's output over `length` tokens to the last `count`."""

    def trim(leaf: Any) -> Any:
        return leaf[:, -count:] if isinstance(leaf, Tensor) and leaf.ndim == 3 and leaf.shape[1] == length else leaf

    return tree_map(trim, output)
