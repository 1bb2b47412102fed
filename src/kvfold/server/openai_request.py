"""Turns a request of OpenAI's API into sequences, and their outputs into the response's body."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

from kvfold.engine.sampling_params import OptionError, SamplingParams
from kvfold.models.tokenization.prompts import Prompts
from kvfold.server.choices import ChatChoice, Choice, Json, TextChoice
from kvfold.server.schema import ChatBody, CompletionBody
from kvfold.server.token_bytes import TokenBytes
from kvfold.utils.sizes import format_size

MAX_TEXT_BYTES = 2 << 20
"""The limit on the text of a request with several prompts. A single prompt is bounded by the context."""


class SequenceFactory(Protocol):
    """The part of `InputProcessor` that the server uses. A cluster's gateway implements it without a model."""

    @property
    def prompts(self) -> Prompts: ...

    def sequence(self, ids: list[int], continues_text: bool, options: SamplingParams) -> Any:
        """Return an object for `Backend.accept`, whose `request` attribute will receive the output."""


class OpenAIRequest:
    def __init__(
        self,
        model: str,
        body: ChatBody | CompletionBody,
        input_processor: SequenceFactory,
        token_bytes: TokenBytes,
        max_text_bytes: int | None = MAX_TEXT_BYTES,
    ) -> None:
        has_default_length = body.max_tokens is None and body.max_completion_tokens is None
        options = dataclasses.replace(body.options(), samples_by_default=True, has_default_length=has_default_length)
        self.body, self.has_logprobs = body, options.logprobs is not None
        self.sequences: list[Any] = []
        self.choices: list[Choice] = []
        logprob_bytes, prompts = token_bytes if self.has_logprobs else None, body.prompts()
        for prompt, (ids, continues_text) in zip(
            prompts, _encoded(prompts, input_processor.prompts, max_text_bytes), strict=True
        ):
            text = prompt if isinstance(prompt, str) else ""
            if isinstance(body, CompletionBody) and not text and (body.echo or logprob_bytes):
                text = token_bytes.decode(ids)
            for number in range(body.n):
                # A hash and not a sum, so that requests with neighbouring seeds share no choices.
                seed = options.seed if options.seed is None or not number else hash((options.seed, number))
                self.sequences.append(
                    input_processor.sequence(ids, continues_text, dataclasses.replace(options, seed=seed))
                )
                index, request = len(self.choices), self.sequences[-1].request
                if isinstance(body, ChatBody):
                    self.choices.append(ChatChoice(index, request, logprob_bytes))
                else:
                    self.choices.append(TextChoice(index, request, logprob_bytes, text, echo=body.echo))
        first = self.choices[0]
        self.head: Json = {
            "id": f"{first.id_prefix}-{uuid.uuid4().hex}",
            "object": first.streamed_kind if body.stream else first.kind,
            "created": int(time.time()),
            "model": model,
        }

    def answer(self) -> Json:
        """Return the response's body. All sequences must have finished."""
        return {
            **self.head,
            "choices": [choice.take(streamed=False)[0] for choice in self.choices],
            "usage": self.usage(),
        }

    def usage(self) -> Json:
        outputs = [choice.request.result() for choice in self.choices]
        firsts = outputs[:: self.body.n]  # a prompt counts once
        prompt, generated = (
            sum(output.prompt_tokens for output in firsts),
            sum(len(output.token_ids) for output in outputs),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(output.cached_tokens for output in firsts)},
        }


def _encoded(given: Sequence[object], prompts: Prompts, max_bytes: int | None) -> list[tuple[list[int], bool]]:
    sizes = [len(prompt.encode(errors="replace")) if isinstance(prompt, str) else 0 for prompt in given]
    if max_bytes and len(given) > 1 and sum(sizes) > max_bytes:
        raise OptionError(
            "prompt",
            f"The prompts have {format_size(sum(sizes))} of text, and the limit for several in one request is "
            f"{format_size(max_bytes)}. Send them in several requests.",
        )
    # The longest prompt is the most likely to be refused, so it is tokenised first.
    by_size = sorted(range(len(given)), key=lambda place: -sizes[place])
    encoded = {place: prompts.ids_of(given[place]) for place in by_size}
    return [encoded[place] for place in range(len(given))]
