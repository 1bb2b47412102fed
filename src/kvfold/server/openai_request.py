"""One of OpenAI's requests: the sequences that it asks for, and its whole answer."""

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
"""Of a request with several prompts. The context bounds the work for a single one."""


class SequenceFactory(Protocol):
    @property
    def prompts(self) -> Prompts: ...

    def sequence(self, ids: list[int], continues_text: bool, options: SamplingParams) -> Any:
        """Something with a `request`."""


class OpenAIRequest:
    def __init__(
        self,
        model: str,
        body: ChatBody | CompletionBody,
        input_processor: SequenceFactory,
        spelling: TokenBytes,
        max_text_bytes: int | None = MAX_TEXT_BYTES,
    ) -> None:
        has_default_length = body.max_tokens is None and body.max_completion_tokens is None
        options = dataclasses.replace(body.options(), samples_by_default=True, has_default_length=has_default_length)
        self.body, self.has_logprobs = body, options.logprobs is not None
        self.sequences: list[Any] = []
        self.choices: list[Choice] = []
        scoring, prompts = spelling if self.has_logprobs else None, body.prompts()
        for prompt, (ids, continues_text) in zip(
            prompts, _encoded(prompts, input_processor.prompts, max_text_bytes), strict=True
        ):
            text = prompt if isinstance(prompt, str) else ""
            if isinstance(body, CompletionBody) and not text and (body.echo or scoring):
                text = spelling.decode(ids)
            for number in range(body.n):
                # Choices differ, and so do those of neighbouring seeds.
                seed = options.seed if options.seed is None or not number else hash((options.seed, number))
                self.sequences.append(
                    input_processor.sequence(ids, continues_text, dataclasses.replace(options, seed=seed))
                )
                index, request = len(self.choices), self.sequences[-1].request
                if isinstance(body, ChatBody):
                    self.choices.append(ChatChoice(index, request, scoring))
                else:
                    self.choices.append(TextChoice(index, request, scoring, text, echo=body.echo))
        first = self.choices[0]
        self.head: Json = {
            "id": f"{first.id_prefix}-{uuid.uuid4().hex}",
            "object": first.streamed_kind if body.stream else first.kind,
            "created": int(time.time()),
            "model": model,
        }

    def answer(self) -> Json:
        """Once all replies are whole."""
        return {**self.head, "choices": [own.take(streamed=False)[0] for own in self.choices], "usage": self.usage()}

    def usage(self) -> Json:
        replies = [choice.request.result() for choice in self.choices]
        firsts = replies[:: self.body.n]  # a prompt counts once
        prompt, generated = sum(own.prompt_tokens for own in firsts), sum(len(own.token_ids) for own in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(own.cached_tokens for own in firsts)},
        }


def _encoded(given: Sequence[object], prompts: Prompts, max_bytes: int | None) -> list[tuple[list[int], bool]]:
    sizes = [len(prompt.encode(errors="replace")) if isinstance(prompt, str) else 0 for prompt in given]
    if max_bytes and len(given) > 1 and sum(sizes) > max_bytes:
        raise OptionError(
            "prompt",
            f"The prompts have {format_size(sum(sizes))} of text, and the limit for several in one request is "
            f"{format_size(max_bytes)}. Send them in several requests.",
        )
    # The longest is the likeliest to be refused, so it goes first.
    order = sorted(range(len(given)), key=lambda place: -sizes[place])
    encoded = {place: prompts.ids_of(given[place]) for place in order}
    return [encoded[place] for place in range(len(given))]
