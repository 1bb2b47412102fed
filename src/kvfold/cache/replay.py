"""KVzip's replay: the model repeats the text, and each token is scored by the most attention that it then gets."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from kvfold.cache.limits import Limits
from kvfold.cache.model_runner import observe
from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.token_log import are_ids
from kvfold.cache.tokens import LayerTokens
from kvfold.methods.eviction import KVzip
from kvfold.methods.eviction.evictor import EvictingGroupCache
from kvfold.methods.eviction.view import stage
from kvfold.models.probe import find_models
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Indices, Mask, on_device, ranges
from kvfold.paging.metadata import AttentionMetadata, Queries
from kvfold.utils.errors import ContextLengthError

_REQUESTS = (
    "\n\nRepeat the previous context exactly.",
    "\n\nRepeat the part of the previous context exactly, starting with",
)
_CUE_TOKENS = 8
_PROTECTED_SCORE = 2  # above any attention weight

# kvzip is meant for documents. It spares a prompt's last tokens, and lets short turns gather.
QUESTION_TOKENS = 64
LEAST_REPLAYED_TOKENS = 128


@dataclass(frozen=True)
class Requests:
    """The token ids around a replay. Without a tokenizer there are none."""

    opening: tuple[int, ...] = ()
    """What the chat template puts before the user's text."""
    first: tuple[int, ...] = ()
    later: tuple[int, ...] = ()
    handover: tuple[int, ...] = ()
    """What it puts between that and the reply."""

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        opening, handover = ChatTemplate(tokenizer).around_user_text()
        first, later = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in _REQUESTS)
        return cls(opening, first, later, handover)


def find_requests(model_name: str, tokenizer: PreTrainedTokenizerBase | None) -> Requests:
    requests = _requests_by_name(model_name) if tokenizer is None else Requests.of(tokenizer)
    if not requests.first:
        warnings.warn(
            "kvzip found no tokenizer for this model, so its replay lacks the request to repeat the text. "
            "Pass prefill(..., tokenizer=tokenizer).",
            stacklevel=4,
        )
    return requests


@functools.cache
def _requests_by_name(name: str) -> Requests:
    try:
        return Requests.of(AutoTokenizer.from_pretrained(name, trust_remote_code=False)) if name else Requests()
    except (OSError, ValueError):
        return Requests()


def unreplayed_tokens(kv_cache: PagedKVCache) -> Indices:
    """Return each row's tokens since its last cut. They are those whose positions are not written down."""
    counts = [
        heads.keys.length - (heads.written_positions.length if heads.written_positions else 0)
        for heads in kv_cache.groups
    ]
    return np.asarray(np.min([count.reshape(kv_cache.padding_mask.rows, -1).min(1) for count in counts], axis=0))


def compress_latest(model: torch.nn.Module, kv_cache: PagedKVCache, limits: Limits) -> None:
    """Cut the tokens since the last cut, in place, but for a question at their end."""
    whole = find_models(model)[0]
    keys, live = kv_cache.origin.token_keys(kv_cache.padding_mask.length), kv_cache.padding_mask.all_marks() == LIVE
    is_latest = live[:, ::-1].cumsum(1)[:, ::-1] <= unreplayed_tokens(kv_cache)[:, None]
    ids = torch.from_numpy(np.where(are_ids(keys), keys, 0)).to(whole.device)
    valid, requests = live & is_latest & are_ids(keys), find_requests(whole.name_or_path or "", None)
    compress_by_replay(model, kv_cache, ids, valid, limits, requests, question_tokens=QUESTION_TOKENS)


@torch.no_grad()
def compress_by_replay(
    model: torch.nn.Module,
    kv_cache: PagedKVCache,
    ids: Tensor,
    valid: Mask,
    limits: Limits,
    requests: Requests,
    replays: dict[int, list[Tensor]] | None = None,
    *,
    question_tokens: int = 0,
) -> None:
    """Cut the `valid` tokens, which are each row's last, in place. `replays` remembers each row's scores.

    The last `question_tokens` stay, as far as they take no more than half of the share.
    """
    scorer, lengths = kv_cache.kv_config.recipe.scorer, kv_cache.padding_mask.live_counts
    assert isinstance(scorer, KVzip)
    quota = limits.scorer_quota(scorer, kv_cache, lengths, is_prompt=True, set_aside=kv_cache.padding_mask.nbytes)
    # Earlier text has no scores left to compete with, so it stays, and the new text gets a share of its own.
    added = valid.sum(1)
    earlier = np.max([heads.stored.reshape(len(added), -1).mean(1) for heads in kv_cache.groups], axis=0) - added
    new_share = quota.budgets * added / np.maximum(lengths, 1)
    with_share = np.maximum(earlier, 0) + new_share
    quota = TokenBudget(with_share if quota.is_share else np.maximum(with_share, quota.budgets), True, quota.is_share)
    for row in np.flatnonzero((quota.budgets < lengths) & valid.any(1)).tolist():
        # The row's fork is gone before the cut, so that the pages are cut in place.
        scores = (replays or {}).get(row) or replay_scores(
            model, scorer, kv_cache.select(np.array([row])), ids[row, valid[row].tolist()], requests
        )
        if replays is not None:
            replays[row] = scores
        for heads, group_scores in zip(kv_cache.groups, scores, strict=True):
            assert isinstance(heads, EvictingGroupCache)
            if spared := int(min(question_tokens, new_share[row] / 2)):
                group_scores[:, -spared:] = _PROTECTED_SCORE
            heads.cut_by_replay(row, group_scores, quota)


def replay_scores(
    model: torch.nn.Module,
    scorer: KVzip,
    kv_cache: PagedKVCache,
    ids: Tensor,
    requests: Requests,
    on_layer: Callable[[int], None] = lambda tokens: None,
) -> list[Tensor]:
    """Return [heads, positions] for each group of a single row. `ids` are the row's last tokens.

    `on_layer` is called after each layer of each pass, with the pass's length.
    """
    groups = [heads for heads in kv_cache.groups if isinstance(heads, EvictingGroupCache)]
    seen, text = int(groups[0].seen[0]), ids.tolist()
    if tuple(text[: len(requests.opening)]) == requests.opening:
        text = text[len(requests.opening) :]
    start = seen - len(text)
    scores = [torch.zeros(len(heads.seen), seen, dtype=torch.float32, device=heads.shape.device) for heads in groups]
    for group_scores in scores:
        group_scores[:, :start] = _PROTECTED_SCORE

    def score_layer(chunk: range, layer: int, tokens: LayerTokens) -> None:
        group, place = kv_cache.places[layer]
        _score_chunk(groups[group], place, tokens, min(scorer.sinks, chunk.start), chunk, scores[group])
        on_layer(tokens.keys.shape[3])

    size, limit = scorer.chunk, kv_cache.kv_config.spec.context_length
    if limit:
        room = limit - seen - max(len(requests.first), len(requests.later) + _CUE_TOKENS) - len(requests.handover)
        if room < _CUE_TOKENS:
            raise ContextLengthError(
                f"kvzip repeats the text after its end, and {seen:,} tokens leave no room for that in the model's "
                f"context of {limit:,}. Shorten it by at least {_CUE_TOKENS - room} tokens."
            )
        size = min(size, room)
    for first in range(0, len(text), size):
        repeated = text[first : first + size]
        request = [*requests.later, *text[first - min(_CUE_TOKENS, size) : first]] if first else requests.first
        chunk = range(start + first, start + first + len(repeated))
        replayed = ids.new_tensor([[*request, *requests.handover, *repeated]])
        observe(model, kv_cache, replayed, functools.partial(score_layer, chunk))
    return scores


def _score_chunk(
    heads: EvictingGroupCache, place: int, tokens: LayerTokens, sinks: int, chunk: range, scores: Tensor
) -> None:
    """Scores by a softmax of its own, over only the sinks, the chunk and the replay."""
    assert tokens.queries is not None
    numbers, shape = heads.numbers(place)[0], heads.shape
    owners, indices = ranges(heads.keys.start[numbers], heads.keys.length[numbers])
    positions = heads.positions(numbers[owners], indices)
    wanted = (positions < sinks) | ((positions >= chunk.start) & (positions < chunk.stop))
    owners, indices, positions = owners[wanted], indices[wanted], positions[wanted]
    if not len(owners):
        return
    counts, count = np.bincount(owners, minlength=len(numbers)), tokens.keys.shape[3]
    sides = 1 + shape.is_latent
    stored = [side.read(numbers[owners], indices) for side in (heads.keys, heads.values)[:sides]]
    staged = stage(heads.keys, counts, torch.cat(stored, dim=1))
    own_keys = torch.cat((tokens.keys, tokens.values)[:sides], dim=-1)[:, 0]
    tables, queries = staged.tables(), tokens.queries[:, 0]
    attend = heads.kernel.prepare(
        AttentionMetadata(tables, tables, np.array([[0, 0, count]], np.int32), 1, len(numbers))
    )
    _, log_sum_exp = attend(0, queries, own_keys, own_keys, scale=1.0, softcap=shape.softcap)
    asked = Queries(
        queries[0].unflatten(0, (len(numbers), -1)).transpose(1, 2),
        log_sum_exp[0].unflatten(1, (len(numbers), -1)).transpose(0, 1),
        np.zeros((len(numbers), count), np.int64),
    )
    everything = np.stack([asked.positions, asked.positions + counts[:, None]], axis=-1)
    most = heads.kernel.attention_scores(tables, asked, everything, shape.softcap, "max")
    inside = positions >= chunk.start
    entries = ranges(np.zeros_like(counts), counts)[1]
    head, entry, number, position = (
        on_device(own[inside], shape.device) for own in (owners, entries, numbers[owners], positions)
    )
    scores[number, position] = most[head, entry]
