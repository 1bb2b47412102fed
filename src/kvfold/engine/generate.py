"""Generates on a caller's `Cache`, for the commands. It samples with `Sequence.advance`, as the engine does."""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.cache.cache import Cache
from kvfold.cache.state import CacheState
from kvfold.engine.generation_config import GenerationSettings
from kvfold.engine.output_decoder import OutputFormat
from kvfold.engine.request import RequestOutput
from kvfold.engine.sampler import argmax_rows
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.speculator import DecodeStep, Speculator, room_for_drafts
from kvfold.engine.structured_output import GrammarCompiler
from kvfold.models.tokenization.prompts import vocabulary_of
from kvfold.paging.indexing import all_valid
from kvfold.paging.layout import MAX_TOKENS
from kvfold.utils.stats import NATIVE


@dataclass(frozen=True)
class TimedOutput:
    output: RequestOutput
    """Its `finish_reason` may also be "interrupted"."""
    token_times: list[float] = field(default_factory=list)
    """When each token came, by `time.perf_counter`."""


@torch.no_grad()
def generate_on_cache(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt_ids: list[int],
    cache: transformers.Cache,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int | None = None,
    is_chat: bool = True,
    constraint: SamplingParams | None = None,
    speculator: Speculator | None = None,
    on_text: Callable[[str], None] = lambda text: None,
    on_reasoning: Callable[[str], None] = lambda text: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> TimedOutput:
    """Continue `prompt_ids`, of which `cache` holds a prefix without the last token, and report the text as it comes.

    Without a `seed`, sampling takes one from torch's generator. Unless `is_chat`, the output continues the text.
    """
    settings = GenerationSettings.of(model, tokenizer)
    if seed is None and temperature:
        seed = int(torch.randint(1 << 62, ()))
    params = dataclasses.replace(constraint or SamplingParams(), max_tokens=max_new_tokens, seed=seed)
    params, output_format = settings.resolve(params, temperature), OutputFormat(tokenizer)
    compiler = GrammarCompiler(output_format, vocabulary_of(model))
    sequence = Sequence(
        prompt_ids, params, max_new_tokens, output_format, settings, compiler, continues_text=not is_chat
    )
    sequence.cached_len, deltas = cache.get_seq_length(), sequence.request.deltas
    reason, reported, token_times = None, 0, list[float]()
    while not sequence.request.done:
        if reason:
            sequence.end(reason)
        else:
            if speculator and isinstance(cache, Cache) and sequence.may_draft:
                reason = _step_with_drafts(model, cache, sequence, speculator)
            else:
                reason = _advance(sequence, _logits(model, cache, sequence.ids[sequence.cached_len :], 1))
            token_times += [time.perf_counter()] * (sequence.output_len - len(token_times))
        for delta in deltas[reported:]:
            if delta.reasoning_content:
                on_reasoning(delta.reasoning_content)
            if delta.text:
                on_text(delta.text)
        reported, reason = len(deltas), reason or ("interrupted" if should_stop() else None)
    if speculator:
        speculator.finish(sequence)
    return TimedOutput(sequence.request.result(), token_times)


def _logits(model: PreTrainedModel, cache: transformers.Cache, token_ids: list[int], kept: int) -> Tensor:
    ids = torch.tensor([token_ids], device=model.device)
    logits: Tensor = model(ids, cache=cache, use_cache=True, logits_to_keep=kept).logits
    return logits[0, -kept:].float()


def _advance(sequence: Sequence, logits: Tensor) -> str | None:
    sequence.cached_len = len(sequence.ids)
    return sequence.advance(logits, argmax_rows(logits))


def _step_with_drafts(model: PreTrainedModel, cache: Cache, sequence: Sequence, speculator: Speculator) -> str | None:
    state = cache.state
    step = DecodeStep(
        [sequence],
        state.kv_cache,
        state.decode_budget(),
        room=0 if state.limits.sets_budget else room_for_drafts(1, 0),  # room for drafts would lower that budget
        has_pending_prefills=False,
        longest_text=_longest_text(state),
        is_native=state.decoder_name == NATIVE,
        has_room=functools.partial(_has_room, state),
    )
    (draft,), began = speculator.propose(step), time.perf_counter()
    state.draft_cache = sequence.draft_cache
    state.is_speculative, state.expected_drafts = bool(draft.tokens or state.draft_cache), None
    try:
        logits = _logits(model, cache, [sequence.ids[-1], *draft.tokens], 1 + len(draft.tokens))
        try:
            reason = draft.verify(lambda at: _advance(sequence, logits[at : at + 1]))
        finally:
            cache.crop(sequence.cached_len - cache.get_seq_length())
    finally:
        state.is_speculative = False
    speculator.observe([draft], time.perf_counter() - began)
    return reason


def _longest_text(state: CacheState) -> int:
    """A pass must not reach tokens that get other rotary frequencies than its first."""
    limit = state.spec.rotary_limit
    return MAX_TOKENS if not limit or (state.spec.needs_restart and state.length > limit) else limit


def _has_room(state: CacheState, drafts: int, extra_bytes: int) -> bool:
    if state.limits.max_bytes is None:
        return True
    needed = state.limits.bytes_after(state.kv_cache, all_valid(1, 1 + drafts), 1 + drafts, state.decode_budget())
    return needed + extra_bytes + (state.draft_cache.nbytes if state.draft_cache else 0) <= state.limits.max_bytes
