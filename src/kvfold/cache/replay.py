"""Runs the replay of a scorer that `needs_replay`, and evicts by its scores.

A replay has the model repeat the cached text, and scores each token by the attention that it then gets.
"""

import functools
import warnings
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvfold.cache.layer_tokens import LayerTokens
from kvfold.cache.limits import Limits
from kvfold.cache.model_runner import observe
from kvfold.cache.padding import LIVE
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.provenance import are_ids
from kvfold.methods.eviction.base import PROTECTED_REPLAY_SCORE, Replay, ReplayPrompt
from kvfold.methods.eviction.evictor import EvictingGroupCache
from kvfold.methods.recipe import Recipe
from kvfold.models.loading import load_tokenizer
from kvfold.models.probe import find_models
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Indices, Mask
from kvfold.utils.errors import Error

# A replay is meant for documents. It spares a prompt's last tokens, and lets short turns gather.
QUESTION_TOKENS = 64
LEAST_REPLAYED_TOKENS = 128


def find_replay_prompt(recipe: Recipe, model_name: str, tokenizer: PreTrainedTokenizerBase | None) -> ReplayPrompt:
    """Tokenise the requests of the recipe's scorer. Without a tokenizer, load the model's or else warn."""
    scorer = recipe.scorer
    if not (scorer and scorer.replay_requests):
        return ReplayPrompt()
    texts = scorer.replay_requests
    if prompt := _tokenised_by_name(texts, model_name) if tokenizer is None else _tokenised(texts, tokenizer):
        return prompt
    warnings.warn(
        f"{scorer.name} found no tokenizer for this model, so its replay lacks the request to repeat the text. "
        "Pass prefill(..., tokenizer=tokenizer).",
        stacklevel=4,
    )
    return ReplayPrompt(requests=((),) * len(texts))


def _tokenised(texts: tuple[str, ...], tokenizer: PreTrainedTokenizerBase) -> ReplayPrompt:
    opening, closing = ChatTemplate(tokenizer).around_user_text()
    requests = tuple(tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return ReplayPrompt(opening, requests, closing)


@functools.cache
def _tokenised_by_name(texts: tuple[str, ...], name: str) -> ReplayPrompt | None:
    try:
        prompt = _tokenised(texts, load_tokenizer(name)) if name else None
    except Error:
        return None
    return prompt if prompt and prompt.requests[0] else None  # a folder without a tokenizer can give an empty one


def unreplayed_tokens(kv_cache: PagedKVCache) -> Indices:
    """Return how many tokens each row has gained since its last replay. They have no written positions yet."""
    counts = [
        group_cache.keys.length - (group_cache.written_positions.length if group_cache.written_positions else 0)
        for group_cache in kv_cache.groups
    ]
    return np.asarray(np.min([count.reshape(kv_cache.padding_mask.rows, -1).min(1) for count in counts], axis=0))


def compress_latest(model: torch.nn.Module, kv_cache: PagedKVCache, limits: Limits) -> None:
    """Replay the tokens since the last replay and evict among them, in place. A question at their end is spared."""
    causal_lm = find_models(model)[0]
    token_keys, live = (
        kv_cache.provenance.token_keys(kv_cache.padding_mask.length),
        kv_cache.padding_mask.all_marks() == LIVE,
    )
    is_latest = live[:, ::-1].cumsum(1)[:, ::-1] <= unreplayed_tokens(kv_cache)[:, None]
    ids = torch.from_numpy(np.where(are_ids(token_keys), token_keys, 0)).to(causal_lm.device)
    valid = live & is_latest & are_ids(token_keys)
    prompt = find_replay_prompt(kv_cache.kv_config.recipe, causal_lm.name_or_path or "", None)
    compress_by_replay(model, kv_cache, ids, valid, limits, prompt, question_tokens=QUESTION_TOKENS)


@torch.no_grad()
def compress_by_replay(
    model: torch.nn.Module,
    kv_cache: PagedKVCache,
    ids: Tensor,
    valid: Mask,
    limits: Limits,
    prompt: ReplayPrompt,
    replays: dict[int, list[Tensor]] | None = None,
    *,
    question_tokens: int = 0,
) -> None:
    """Replay each row's last tokens, the `valid` ones, and evict among them in place. `replays` caches the scores.

    The last `question_tokens` stay, as far as they take no more than half of the new tokens' budget.
    """
    scorer, lengths = kv_cache.kv_config.recipe.scorer, kv_cache.padding_mask.live_counts
    assert scorer is not None
    budget = limits.scorer_budget(
        scorer, kv_cache, lengths, is_prefill=True, reserved_bytes=kv_cache.padding_mask.nbytes
    )
    # Earlier text has no scores left to compete with, so it stays, and the new text gets a separate share.
    added = valid.sum(1)
    earlier = (
        np.max([group_cache.stored.reshape(len(added), -1).mean(1) for group_cache in kv_cache.groups], axis=0) - added
    )
    new_share = budget.budgets * added / np.maximum(lengths, 1)
    with_share = np.maximum(earlier, 0) + new_share
    budget = TokenBudget(
        with_share if budget.is_share else np.maximum(with_share, budget.budgets), True, budget.is_share
    )
    for row in np.flatnonzero((budget.budgets < lengths) & valid.any(1)).tolist():
        # The row's fork is freed before the eviction, so that no page has to be copied.
        scores = (replays or {}).get(row) or replay_scores(
            model, kv_cache.select(np.array([row])), ids[row, valid[row].tolist()], prompt
        )
        if replays is not None:
            replays[row] = scores
        for group_cache, group_scores in zip(_evicting(kv_cache), scores, strict=True):
            if spared := int(min(question_tokens, new_share[row] / 2)):
                group_scores[:, -spared:] = PROTECTED_REPLAY_SCORE
            group_cache.cut_by_replay(row, group_scores, budget)


def replay_scores(
    model: torch.nn.Module,
    kv_cache: PagedKVCache,
    ids: Tensor,
    prompt: ReplayPrompt,
    on_layer: Callable[[int], None] = lambda tokens: None,
) -> list[Tensor]:
    """Return scores [heads, positions] for each group of a single-row cache. `ids` are the row's last tokens.

    `on_layer` is called after each layer of each pass, with the pass's length.
    """

    def run(replayed: list[int], score_layer: Callable[..., None]) -> None:
        def observer(layer: int, tokens: LayerTokens) -> None:
            assert tokens.queries is not None
            score_layer(*kv_cache.places[layer], tokens.queries[:, 0], tokens.keys[:, 0], tokens.values[:, 0])
            on_layer(len(replayed))

        observe(model, kv_cache, ids.new_tensor([replayed]), observer)

    scorer, context_length = kv_cache.kv_config.recipe.scorer, kv_cache.kv_config.spec.context_length
    assert scorer is not None
    return scorer.replay_scores(Replay(_evicting(kv_cache), ids.tolist(), prompt, context_length, run))


def _evicting(kv_cache: PagedKVCache) -> list[EvictingGroupCache]:
    """Return the group caches, which all evict under a recipe with a scorer."""
    return cast(list[EvictingGroupCache], kv_cache.groups)
