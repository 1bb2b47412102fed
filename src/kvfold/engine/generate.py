"""Generates on a caller's `Cache`, for the commands. It samples with `Sequence.advance`, as the engine does."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.engine.generation_config import GenerationSettings
from kvfold.engine.output_decoder import OutputFormat
from kvfold.engine.request import RequestOutput
from kvfold.engine.sampler import argmax_rows
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.sequence import Sequence
from kvfold.engine.structured_output import GrammarCompiler
from kvfold.models.tokenization.prompts import vocabulary_of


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
    sequence.cached_len, deltas, device = cache.get_seq_length(), sequence.request.deltas, model.device
    reason, reported, token_times = None, 0, []
    while not sequence.request.done:
        if reason:
            sequence.end(reason)
        else:
            ids = torch.tensor([sequence.ids[sequence.cached_len :]], device=device)
            logits = model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits[0, -1:].float()
            sequence.cached_len = len(sequence.ids)
            reason = sequence.advance(logits, argmax_rows(logits))
            token_times.append(time.perf_counter())
        for delta in deltas[reported:]:
            if delta.reasoning_content:
                on_reasoning(delta.reasoning_content)
            if delta.text:
                on_text(delta.text)
        reported, reason = len(deltas), reason or ("interrupted" if should_stop() else None)
    return TimedOutput(sequence.request.result(), token_times)
