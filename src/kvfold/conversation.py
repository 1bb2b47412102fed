"""A conversation with a model that reads each part of its history only once."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from kvfold.cache.cache import Cache
from kvfold.errors import ContextLengthError, InputError
from kvfold.eviction import KVzip
from kvfold.models.probe import describe

_QUESTION_TOKENS = 64
_MOST_CHARACTERS_A_TOKEN = 16  # a longer text is first tried by its beginning, so that it is refused quickly


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0
    """0 always takes the likeliest token."""


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: str
    """ "stop" if the model ended the reply, "length" if a limit did."""
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt: those that did not have to be read again."""
    new_tokens: int
    first_token_s: float
    tokens_per_s: float | None
    """After the first token, if there was another."""


class Conversation:
    """Works with a kvfold cache, which reads in chunks, or an ordinary one.

    A model without a chat template continues the plain text.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        cache: transformers.Cache,
        system: str | None = None,
        chunk_tokens: int = 1024,
    ) -> None:
        self._model: Any = model
        self._spec = describe(model)
        endless = isinstance(cache, Cache) and cache._blueprint.is_endless
        self._context_length = None if endless else self._spec.context_length
        self._tokenizer = tokenizer
        self._cache = cache
        self._chunk_tokens = chunk_tokens
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._cached: list[int] = []
        endings = self._model.generation_config.eos_token_id
        self._endings = endings if isinstance(endings, list) else [endings]

    def reset(self) -> None:
        self._messages, self._cached = self._opening, []
        self._cache.reset()

    def ask(
        self,
        text: str,
        sampling: Sampling,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
        on_text: Callable[[str], None] = lambda text: None,
    ) -> Reply:
        """Reports how much of the prompt has been read, then the reply as it comes. A turn that fails is forgotten."""
        messages = [*self._messages, {"role": "user", "content": text}]
        prompt = self._encode(messages)
        room = (self._context_length or len(prompt) + sampling.max_new_tokens) - len(prompt)
        longest = min(sampling.max_new_tokens, room)
        streamer = _Streamer(self._tokenizer, on_text)
        began = time.perf_counter()
        reused = self._rewind_to(prompt)
        self._cached = prompt[:-1]
        self._prefill(prompt, reused, on_progress)
        ids = torch.tensor([prompt], device=self._model.device)
        sampled = {"temperature": sampling.temperature} if sampling.temperature else {}
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=self._cache,
            use_cache=True,
            cache_implementation=None,
            streamer=streamer,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
            tokenizer=self._tokenizer,  # for any stop strings in the model's own settings
            max_new_tokens=longest,
            do_sample=bool(sampled),
            **sampled,
        )[0].tolist()
        self._cached = output[:-1]
        answer = "".join(streamer.pieces)
        self._messages = [*messages, {"role": "assistant", "content": answer}]
        first, *later = streamer.times
        return Reply(
            text=answer,
            finish_reason="stop" if output[-1] in self._endings or len(output) < len(prompt) + longest else "length",
            prompt_tokens=len(prompt),
            cached_tokens=reused,
            new_tokens=len(output) - len(prompt),
            first_token_s=first - began,
            tokens_per_s=len(later) / (later[-1] - first) if later else None,
        )

    def _encode(self, messages: list[dict[str, str]]) -> list[int]:
        templated = bool(self._tokenizer.chat_template)
        if templated:
            try:
                text = str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
            except jinja2.TemplateError as error:
                raise InputError(f"The model's chat template refuses this conversation: {error}") from error
        else:
            text = "\n\n".join(message["content"] for message in messages)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt has bytes that are not text. Set the terminal to UTF-8.") from None
        limit = self._context_length
        beginning = text[: limit * _MOST_CHARACTERS_A_TOKEN] if limit else text
        ids: list[int] = self._tokenizer(beginning, add_special_tokens=not templated).input_ids
        if limit and beginning != text and len(ids) < limit:
            beginning, ids = text, self._tokenizer(text, add_special_tokens=not templated).input_ids
        if limit and len(ids) >= limit:
            raise ContextLengthError(
                f"The prompt has {'' if beginning == text else 'over '}{len(ids):,} tokens, but the model's context "
                f"is {limit:,}, with the reply. Shorten it, or choose a model with a longer context."
            )
        if not ids:
            raise InputError("The prompt is empty.")
        if max(ids) >= self._model.get_input_embeddings().weight.shape[0]:
            raise InputError(f"The tokenizer does not belong to this model, which has no token {max(ids)}.")
        return ids

    def _rewind_to(self, prompt: list[int]) -> int:
        """Leaves in the cache only what the prompt starts with. A template may have rewritten the earlier turns."""
        held = self._cache.get_seq_length()
        known = self._cached[:held]
        shared = next((i for i, (old, new) in enumerate(zip(known, prompt[:-1], strict=False)) if old != new), None)
        shared = min(len(known), len(prompt) - 1) if shared is None else shared
        if shared < self._first_chunk(prompt):
            shared = 0
        try:
            if 0 < shared < held:
                self._cache.crop(shared - held)
        except InputError:  # sliding layers and evicted ones cannot go back
            shared = 0
        if not shared:
            self._cache.reset()
        return shared

    def _first_chunk(self, prompt: list[int]) -> int:
        """A model that changes its rotary frequencies past some length must see more than that in its first pass."""
        limit = self._spec.restart_length
        return limit + 1 if limit and self._spec.needs_restart and len(prompt) > limit else 0

    def _prefill(self, prompt: list[int], done: int, on_progress: Callable[[int, int], None]) -> None:
        """Reads all but the last token, which `generate` needs."""
        end = len(prompt) - 1
        if self._first_chunk(prompt) > end or done == end:
            return
        ids, cache, chunked = torch.tensor([prompt[done:end]], device=self._model.device), self._cache, 0
        if isinstance(cache, Cache):
            chunked = ids.shape[1]
            if isinstance(cache.recipe.scorer, KVzip):
                # It is meant to compress a document before the questions come, and must not cut those.
                chunked = 0 if done else max(chunked - _QUESTION_TOKENS, self._first_chunk(prompt), 1)
            if chunked:
                options: dict[str, Any] = {
                    "chunk_size": self._chunk_tokens,
                    "tokenizer": self._tokenizer,
                    "on_progress": on_progress,
                }
                cache.prefill(ids[:, :chunked], **options)
        if chunked < ids.shape[1]:
            with torch.no_grad():
                self._model(ids[:, chunked:], cache=cache, use_cache=True, logits_to_keep=1)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._on_text = on_text
        self.pieces: list[str] = []
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.pieces.append(text)
            self._on_text(text)
