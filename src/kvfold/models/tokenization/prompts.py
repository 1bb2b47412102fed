"""Turns messages and texts into the ids that a model reads."""

import copy
import datetime
import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.models.tokenization.chats import Chat, Messages
from kvfold.models.tokenization.control import ControlTokens, texts_of
from kvfold.models.tokenization.encoder import LONG_TEXT, Beginning, Encoder
from kvfold.models.tokenization.message_fields import REASONING_FIELDS, fields_with_content
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.tool_use import ToolUse
from kvfold.utils.dates import parse_date
from kvfold.utils.errors import ContextLengthError, InputError

MOST_CHARACTERS_A_TOKEN = 10
"""A prompt's limit in characters, per token of context. Prose and code have 3 to 5; only long runs have more."""


def vocabulary_of(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().weight)  # type: ignore[arg-type]


class Prompts:
    """Encodes and checks prompts for a model with `vocabulary` ids and a context of `limit` tokens.

    Only a raw text may hold control tokens. In a message or a document their spellings are ordinary text. For a text
    of over twice the limit, the `encode` methods may return only a beginning, which `checked` refuses.
    """

    def __init__(
        self,
        vocabulary: int,
        tokenizer: PreTrainedTokenizerBase | None,
        limit: int | None,
        date: datetime.date | str | None = None,
    ) -> None:
        self.vocabulary, self.limit, self._date = vocabulary, limit, parse_date(date)
        self.variables: Mapping[str, object] = {}
        """What `encode` gives the template."""
        self._codec = None if tokenizer is None else _Codec(tokenizer, self._date)

    @property
    def _text(self) -> "_Codec":
        if self._codec is None:
            raise InputError("Without a tokenizer, a prompt must be token ids.")
        return self._codec

    @property
    def has_template(self) -> bool:
        return self._codec is not None and self._codec.template.exists

    @property
    def uses_date(self) -> bool:
        """Whether the template reads the clock, so that the same chat has other ids tomorrow unless `date` is set."""
        return self._codec is not None and self._codec.template.uses_date

    @property
    def date(self) -> datetime.date | None:
        return self._date

    @date.setter
    def date(self, date: datetime.date | str | None) -> None:
        self._date = parse_date(date)
        if self._codec:
            self._codec.template.date = self._date

    def ids_of(self, prompt: object) -> tuple[list[int], bool]:
        """Return a prompt's ids, and whether the output continues its text. Tokenising stops at the limit."""
        enough = self.limit or math.inf
        if isinstance(prompt, Tensor | np.ndarray):
            prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
        if isinstance(prompt, str):
            self._check_far_too_long(prompt)
            return self.checked(self._text.encode_raw(prompt, enough, add_special_tokens=True)), True
        if isinstance(prompt, list | tuple):
            kinds = set(map(type, prompt))
            if all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
                self._check_length(len(prompt))
                return self.checked([int(token) for token in prompt]), True
            prompt = Chat(prompt)
        if isinstance(prompt, Chat) and all(
            isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in prompt.messages
        ):
            self._check_far_too_long(chat := self._text.fitted(prompt))
            _check_fields(chat.messages, self._text.template)
            return self.checked(self._text.encode_chat(chat, enough)), chat.continue_final_message
        raise InputError("A prompt is a text, a list of token ids, or a list of messages with a role and a content.")

    def with_limit(self, limit: int) -> "Prompts":
        """Return a copy for another context length, such as to count the tokens of a prompt that does not fit."""
        prompts = copy.copy(self)
        prompts.limit = limit
        return prompts

    def encode(self, messages: Messages) -> list[int]:
        """Encode a chat up to where the reply begins. Without a template, the messages are joined as plain text."""
        return self._text.encode_chat(Chat(messages, (), self.variables), 2 * (self.limit or math.inf))

    def encode_plain(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode a user's text or a document, outside any template."""
        return self._text.encode_plain(text, 2 * (self.limit or math.inf), add_special_tokens=add_special_tokens)

    def encode_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode a raw prompt, which may hold control tokens."""
        return self._text.encode_raw(text, 2 * (self.limit or math.inf), add_special_tokens=add_special_tokens)

    def checked(self, ids: list[int]) -> list[int]:
        self._check_length(len(ids), is_partial=isinstance(ids, Beginning))
        if not ids:
            raise InputError("The prompt is empty.")
        if not 0 <= (token := min(ids) if min(ids) < 0 else max(ids)) < self.vocabulary:
            raise InputError(
                f"This model has no token {token}: its ids are 0 to {self.vocabulary - 1}. "
                "The ids, or the tokenizer, do not belong to it."
            )
        return ids

    def _check_far_too_long(self, prompt: str | Chat) -> None:
        """Refuse a very long prompt cheaply, since tokenising up to a limit of a million tokens takes seconds."""
        if self.limit and sum(map(len, _texts_in(prompt))) >= LONG_TEXT:
            text = self._text.rendered(prompt)
            if len(text) > (most := max(MOST_CHARACTERS_A_TOKEN * self.limit, LONG_TEXT)):
                raise ContextLengthError(
                    f"The prompt has {len(text):,} characters, and the limit for the model's context of "
                    f"{self.limit:,} tokens is {most:,}. Shorten it, or choose a model with a longer context."
                )
            self._check_length(min(self._text.least_tokens(text), self.limit), is_partial=True)

    def _check_length(self, length: int, *, is_partial: bool = False) -> None:
        if self.limit and length >= self.limit:
            raise ContextLengthError(
                f"The prompt has {'over ' * is_partial}{length:,} tokens, but the model's context "
                f"is {self.limit:,}, with the reply. Shorten it, or choose a model with a longer context."
            )


class _Codec:
    """The part of `Prompts` that needs a tokenizer. Each method may stop once it has `enough` ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime.date | None) -> None:
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self.template = ChatTemplate(tokenizer, date)

    @functools.cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self.template)

    @functools.cached_property
    def _tool_use(self) -> ToolUse:
        return ToolUse(self.template)

    def fitted(self, chat: Chat) -> Chat:
        if not (chat.tools or any(message.get("tool_calls") for message in chat.messages)):
            return chat
        _check_unicode(_texts_in(chat))
        return self._tool_use.fitted(chat)

    def rendered(self, prompt: str | Chat) -> str:
        """Return roughly the text that would be tokenised. A template may leave text out."""
        _check_unicode(_texts_in(prompt))
        if isinstance(prompt, str):
            return prompt
        return self.template.render_chat(prompt) if self.template.source else _joined(prompt.messages)

    def least_tokens(self, text: str) -> int:
        return self._encoder.least_tokens(text)

    def encode_raw(self, text: str, enough: float, *, add_special_tokens: bool) -> list[int]:
        _check_unicode([text])
        return self._encoder.encode(text, enough, add_special_tokens=add_special_tokens)

    def encode_plain(self, text: str, enough: float, *, add_special_tokens: bool) -> list[int]:
        _check_unicode([text])
        control = self._control.ids.values()
        return self._encoder.encode_pieces([text], control, enough, add_special_tokens=add_special_tokens)

    def encode_chat(self, chat: Chat, enough: float) -> list[int]:
        template, encoder, messages, parts = self.template, self._encoder, chat.messages, chat.parts
        if not template.exists:
            return self.encode_plain(_joined(messages), enough, add_special_tokens=True)
        _check_unicode(texts_of(parts))
        if template.is_mistral_common:
            return encoder.overflow(_joined(messages), enough) or template.encode_with_mistral_common(chat)
        template.check_roles(messages)
        rendered = template.render_chat(chat)
        if chat.tools and chat.tools[-1]["name"] not in rendered:
            raise InputError("The model's chat template leaves the tools out of this conversation.")
        if isinstance(ids := encoder.encode(rendered, enough), Beginning):
            return ids
        control = self._control
        if (escaped := control.escape(parts)) != parts:
            rendered = template.render_chat(chat.with_parts(escaped))
        # A control token can also form where the template joins or edits texts, or in the tokenizer's normaliser.
        control_ids = set(control.ids.values())
        if control.are_in(parts) or sum(map(control_ids.__contains__, ids)) > control.count(rendered):
            return encoder.encode_pieces(control.split(rendered, parts), control_ids, enough)
        return ids


def _check_fields(messages: Messages, template: ChatTemplate) -> None:
    """Refuses a field such as `images` that the template never mentions."""
    known = {"role", "content", "name", "tool_call_id", *REASONING_FIELDS}
    known |= {"tool_calls"} if template.is_mistral_common else set()
    for name in dict.fromkeys(name for message in messages for name in fields_with_content(message)):
        if name not in known and str(name) not in template.source + template.tool_source:
            raise InputError(f"A message has the field {name!r:.80}, which the model's chat template does not read.")


def _texts_in(prompt: str | Chat) -> Iterable[str]:
    return texts_of(prompt.parts if isinstance(prompt, Chat) else prompt)


def _joined(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages)


def _check_unicode(texts: Iterable[str]) -> None:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt has bytes that are not text. Send it, or set the terminal, in UTF-8.") from None


def common_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))
