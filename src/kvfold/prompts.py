"""Turns messages into the ids that a model reads."""

import jinja2
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.errors import ContextLengthError, InputError
from kvfold.history import Message

_MOST_CHARACTERS_A_TOKEN = 32  # a longer text is first tried by its beginning, so that it is refused quickly


class Prompts:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, limit: int | None) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        self._vocabulary = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
        self._was_cut = False

    def encode(self, messages: list[Message]) -> list[int]:
        """Of a text that is over twice the limit, it may give only a beginning that is so too."""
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
        limit = self._limit
        beginning = text[: limit * _MOST_CHARACTERS_A_TOKEN] if limit else text
        ids: list[int] = self._tokenizer(beginning, add_special_tokens=not templated).input_ids
        if limit and beginning != text and len(ids) < 2 * limit:
            beginning, ids = text, self._tokenizer(text, add_special_tokens=not templated).input_ids
        self._was_cut = beginning != text
        return ids

    def check(self, ids: list[int]) -> None:
        """For the last that `encode` gave."""
        if self._limit and len(ids) >= self._limit:
            raise ContextLengthError(
                f"The prompt has {'over ' * self._was_cut}{len(ids):,} tokens, but the model's context is "
                f"{self._limit:,}, with the reply. Shorten it, or choose a model with a longer context."
            )
        if not ids:
            raise InputError("The prompt is empty.")
        if max(ids) >= self._vocabulary:
            raise InputError(f"The tokenizer does not belong to this model, which has no token {max(ids)}.")
