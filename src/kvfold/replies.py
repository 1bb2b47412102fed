"""One reply from `model.generate`, with the sampler, the stop strings and the reasoning parser of the engine."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.serving.defaults import APPLIED_SETTINGS, GenerationSettings
from kvfold.serving.detokenizer import ReplyDecoder, ReplyFormat
from kvfold.serving.options import Options
from kvfold.serving.sampler import Sampler

# Whatever the checkpoint says, `generate` takes one step a token, with the cache, and chooses nothing itself.
_PLAIN_STEPS: dict[str, Any] = {
    **dict.fromkeys(APPLIED_SETTINGS),
    **dict.fromkeys(("cache_implementation", "guidance_scale", "penalty_alpha", "dola_layers", "max_time")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "token_healing", "max_length")),
    "do_sample": False,
    "use_cache": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}


@dataclass
class GeneratedReply:
    token_ids: list[int] = field(default_factory=list)
    """The new ones, with those of an end token or a stop string."""
    text: str = ""
    reasoning_content: str = ""
    finish_reason: str = "length"
    token_times: list[float] = field(default_factory=list)
    """When each token came, by `time.perf_counter`."""


def generate_reply(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt_ids: list[int],
    cache: transformers.Cache,
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int | None = None,
    is_chat: bool = True,
    on_text: Callable[[str], None] = lambda text: None,
    on_reasoning: Callable[[str], None] = lambda text: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> GeneratedReply:
    """Continues `prompt_ids`, of which `cache` holds a prefix, and reports the text as it comes.

    Without a `seed`, sampling takes one from torch's generator. Unless `is_chat`, the reply continues the text.
    """
    settings, reply = GenerationSettings.of(model, tokenizer), GeneratedReply()
    if seed is None and temperature:
        seed = int(torch.randint(1 << 62, ()))
    options = settings.resolve(Options(max_tokens=max_new_tokens, seed=seed), temperature)
    eos = settings.eos_token_ids
    sampler = Sampler(options, prompt_ids, eos, settings.processors(prompt_ids, max_new_tokens))
    decoder = ReplyDecoder(ReplyFormat(tokenizer), prompt_ids, options.stops, continues_text=not is_chat)

    def report(text: str, reasoning: str) -> None:
        reply.text += text
        reply.reasoning_content += reasoning
        if reasoning:
            on_reasoning(reasoning)
        if text:
            on_text(text)

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        token = sampler.choose(scores[0])
        forced = torch.full_like(scores, -math.inf)
        forced[0, token] = 0
        return forced

    def has_ended(ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        reply.token_ids.append(token := int(ids[0, -1]))
        reply.token_times.append(time.perf_counter())
        may_stop = len(reply.token_ids) >= (options.min_tokens or 0)
        report(*decoder.add(token, may_stop=may_stop, is_eos=token in eos))
        if token in eos or decoder.has_stopped:
            reply.finish_reason = "stop"
        elif should_stop():
            reply.finish_reason = "interrupted"
        return torch.full((1,), reply.finish_reason != "length", device=ids.device)

    ids = torch.tensor([prompt_ids], device=model.device)
    generator: Any = model
    generator.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        logits_processor=transformers.LogitsProcessorList([] if sampler.is_argmax else [choose]),
        stopping_criteria=transformers.StoppingCriteriaList([has_ended]),
        **_PLAIN_STEPS | {"max_new_tokens": max_new_tokens, "eos_token_id": None},
    )
    report(*decoder.end())
    return reply
