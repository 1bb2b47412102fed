"""The rules that rank a prompt's passages' tokens for recomputation. Each runs one pass that stores nothing."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvfold.cache.blending.batch import BlendBatch
from kvfold.cache.blending.reader import PassageReader
from kvfold.cache.blending.sources import LoadedPassage
from kvfold.cache.layer_tokens import LayerTokens
from kvfold.cache.model_runner import run_batch
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.paging.indexing import Indices

_MOST_QUESTION_TOKENS = 64
_OPENING_TOKENS = 16  # the question needs these as attention sinks
_LEAST_EXPONENT = -30.0  # subnormal weights would be slow

Scores = NDArray[np.float32]


class _Scored(Exception):
    """Ends a pass whose later layers are not needed."""


def question_attention(
    model: torch.nn.Module, kv_cache: PagedKVCache, prompt: Indices, passages: Sequence[LoadedPassage]
) -> Scores:
    """ProphetKV: run the prompt's last tokens over the passages, and sum their attention over heads and layers."""
    opening = np.arange(kv_cache.padding_mask.length, min(passages[0].start, _OPENING_TOKENS))
    question = np.arange(max(passages[-1].stop, len(prompt) - _MOST_QUESTION_TOKENS), len(prompt))
    covered = np.concatenate([opening, *(np.arange(passage.start, passage.stop) for passage in passages), question])
    scores = np.zeros(len(prompt), np.float32)

    def add(layer: int, tokens: LayerTokens) -> None:
        assert tokens.queries is not None
        assert tokens.log_sum_exp is not None
        keys, softcap = tokens.keys[0, 0], kv_cache.kv_config.spec.layers[layer].softcap
        queries = tokens.queries[0, 0, :, -len(question) :].reshape(len(keys), -1, keys.shape[2])
        totals = tokens.log_sum_exp[0, 0, :, -len(question) :].reshape(len(keys), -1, 1)
        weights = queries.new_zeros(len(covered))
        for head_queries, head_keys, head_totals in zip(queries, keys, totals, strict=True):
            logits = head_queries @ head_keys.float().T
            if softcap:
                logits.div_(softcap).tanh_().mul_(softcap)
            weights += logits.sub_(head_totals).clamp_(_LEAST_EXPONENT, 0).exp_().sum(0)
        scores[covered] += weights.cpu().numpy()

    run_batch(model, BlendBatch(kv_cache, prompt, passages, covered, np.append(opening, question), add))
    return scores


def key_deviation(
    model: torch.nn.Module, kv_cache: PagedKVCache, prompt: Indices, passages: Sequence[LoadedPassage]
) -> Scores:
    """CacheBlend: run all tokens up to the second layer, and measure how far its keys are from the passages' own."""
    begin, scores = kv_cache.padding_mask.length, np.zeros(len(prompt), np.float32)
    covered, compared_layer = np.arange(begin, passages[-1].stop), sorted(kv_cache.places)[:2][-1]

    def compare(layer: int, tokens: LayerTokens) -> None:
        if layer != compared_layer:
            return
        for passage in passages:
            width = kv_cache.kv_config.spec.layers[layer].head.key_width
            fresh = tokens.keys[0, 0, :, passage.start - begin : passage.stop - begin, :width]
            PassageReader(passage).read_keys(layer, stale := fresh.new_empty(fresh.shape, dtype=torch.float32))
            scores[passage.start : passage.stop] = (fresh - stale).square().sum((0, 2)).cpu().numpy()
        raise _Scored

    with contextlib.suppress(_Scored):
        run_batch(model, BlendBatch(kv_cache, prompt, [], covered, covered, compare))
    return scores


RULES = {"question": question_attention, "deviation": key_deviation}
