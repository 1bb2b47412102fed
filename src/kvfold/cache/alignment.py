"""Checks that a forward pass continues what the cache holds. transformers does not, and then gives wrong logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.models.hf_attention import NewTokens
from kvfold.paging.indexing import Mask
from kvfold.utils.errors import InputError


def starts_over(seen: int, tokens: NewTokens, positions: Tensor | None, *, assisted: bool) -> bool:
    """Whether the pass feeds the whole text again from position 0, as at the start of assisted decoding."""
    mask = tokens.attention_mask
    if assisted and positions is None and mask is None and seen > tokens.count:
        raise InputError(f"The cache holds {seen} tokens, and assisted decoding got fewer. Use a new cache or reset().")
    if not 0 < seen <= tokens.count or (mask is not None and mask.shape[1] != tokens.count):
        return False
    return assisted if positions is None else not positions[:, 0].any()


def align(kv_cache: PagedKVCache, tokens: NewTokens, positions: Tensor | None) -> tuple[PagedKVCache, Mask]:
    """The contents as the pass needs them, and which of its tokens are not padding. The original does not change."""
    rows, seen = kv_cache.padding_mask.rows, kv_cache.padding_mask.length
    if tokens.rows != rows:
        if seen and tokens.rows % rows:
            raise InputError(
                f"The cache holds {rows} sequences, but the input has {tokens.rows}. "
                "Use a new cache, or choose rows with batch_select_indices()."
            )
        # Beams and num_return_sequences repeat each input row, and leave a filled cache as it is.
        kv_cache = kv_cache.select(np.arange(tokens.rows) * rows // tokens.rows)
    valid = np.ones((tokens.rows, tokens.count), bool)
    if tokens.attention_mask is not None:
        mask = tokens.attention_mask.cpu().numpy()
        if mask.ndim != 2 or len(mask) != tokens.rows or mask.shape[1] < seen + tokens.count:
            raise InputError(
                f"The attention_mask is {tuple(mask.shape)}, but must cover {tokens.rows} rows of the {seen} cached "
                f"tokens and the {tokens.count} new ones. For a prompt that starts afresh, use a new cache or reset()."
            )
        valid = mask[:, seen : seen + tokens.count].copy()
        kv_cache = _masked(kv_cache, mask[:, :seen])
    if seen and positions is not None and tokens.count > 1:
        _check_positions(kv_cache, valid, positions)
    return kv_cache, valid


def checked_input(
    input_ids: Tensor | Sequence[int], attention_mask: Tensor | None, chunk_size: int, model: PreTrainedModel
) -> tuple[Tensor, Mask]:
    """The arguments of `prefill`, as ids [rows, tokens] on the model's device and which of them are not padding."""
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


def _masked(kv_cache: PagedKVCache, history: Mask) -> PagedKVCache:
    live = kv_cache.padding_mask.all_marks() == LIVE
    if (history == live).all():
        return kv_cache
    if (history & ~live).any():
        raise InputError(
            "The attention_mask shows tokens that were masked earlier, which the cache has not kept. "
            "Keep the zeros of the earlier mask, or use a new cache."
        )
    kv_cache = kv_cache.fork()
    kv_cache.hide(live & ~history)
    return kv_cache


def _check_positions(kv_cache: PagedKVCache, valid: Mask, positions: Tensor) -> None:
    first = np.broadcast_to(positions.cpu().numpy(), valid.shape)[np.arange(len(valid)), valid.argmax(1)]
    held = kv_cache.padding_mask.live_counts
    for row in np.flatnonzero((first < held) & valid.any(1)):
        raise InputError(
            f"The input starts at position {first[row]}, but the cache already holds {held[row]} tokens. Pass the "
            "cached text and at least one more token. For another text, use a new cache or reset()."
        )
