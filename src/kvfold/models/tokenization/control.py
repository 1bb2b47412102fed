"""Tells the control tokens that a chat template writes from the same spellings in users' text.

A template may trim, split, join or JSON-encode a message, so positions cannot be followed through it. Instead the
characters with which control tokens begin and end are swapped for stand-ins before it runs. Whatever control token
is then in its output is its own. The stand-ins are lone surrogates, which no valid text holds.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.chats import Messages
from kvfold.models.tokenization.reasoning import ReasoningFormat
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.vocabulary import added_tokens, pattern_of, special_tokens

_LAST_STAND_IN = 0xDBFF
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # such as Qwen's <|fim_prefix|>, which it does not flag as special
_WORDS = re.compile(r"[\w\s]*|.", re.DOTALL)


class ControlTokens:
    """The special tokens, and the other added tokens that give a chat its structure."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        special, reasoning = special_tokens(tokenizer), ReasoningFormat(tokenizer)
        turns = "\0".join(template.samples())
        written = template.source, template.tool_source, turns
        declared = getattr(tokenizer, "chat_control_tokens", None) or ()
        self.ids = {
            spelling: token
            for token, spelling in added_tokens(tokenizer).items()
            if token in special
            or token in reasoning.markers
            or spelling in declared
            or _BARRED.fullmatch(spelling)
            or (any(spelling in text for text in written) and not _WORDS.fullmatch(spelling.strip()))
            if spelling.strip()
        }
        self._pattern = pattern_of(self.ids)
        # A client sends back what the model wrote, such as <think> or <tool_call>. None of these opens a turn.
        self._in_replies = {
            spelling
            for spelling, token in self.ids.items()
            if (token not in special and spelling not in turns)
            or (token in reasoning.markers and not reasoning.is_harmony)
        }
        ends = sorted({spelling.strip()[place] for spelling in self.ids for place in (0, -1)})
        self._stand_ins = {character: chr(_LAST_STAND_IN - place) for place, character in enumerate(ends)}
        self._brackets = [character for character in ends if not character.isalnum()]

    def count(self, text: str) -> int:
        return len(self._pattern.findall(text))

    def are_in(self, messages: Messages) -> bool:
        """Whether a message spells out a whole control token that must stay text."""
        return any(
            match[0] not in self._kept_in(message)
            for message in messages
            for text in texts_of(message)
            for match in self._pattern.finditer(text)
        )

    def _kept_in(self, message: Mapping[str, Any]) -> set[str]:
        return self._in_replies if message["role"] == "assistant" else set()

    def escape(self, messages: Messages) -> Messages:
        return [self._escape_message(message) for message in messages]

    def _escape_message(self, message: Mapping[str, Any]) -> Any:
        kept = self._kept_in(message)

        def escape(text: str) -> str:
            pieces = self._pattern.split(text)
            pieces[::2] = map(self._escape_brackets, pieces[::2])
            pieces[1::2] = (piece if piece in kept else self._escape_token(piece) for piece in pieces[1::2])
            return "".join(pieces)

        return _map_texts(message, escape)

    def _escape_brackets(self, text: str) -> str:
        for bracket in self._brackets:
            text = text.replace(bracket, self._stand_ins[bracket])
        return text

    def _escape_token(self, spelling: str) -> str:
        return "".join(self._stand_ins.get(character, character) for character in spelling)

    def split(self, rendered: str, messages: Messages) -> list[str | int]:
        """Turns the rendering of the escaped `messages` into plain texts and the ids of the control tokens between."""
        # JSON and repr() write a stand-in as an escape sequence. One that a user wrote must stay as it is.
        has_sequences = any("\\udb" in text for text in texts_of(messages))
        pieces: list[str | int] = []
        for place, piece in enumerate(self._pattern.split(rendered)):
            if place % 2:
                pieces.append(self.ids[piece])
                continue
            for character, stand_in in self._stand_ins.items():
                piece = piece.replace(stand_in, character)
                piece = piece if has_sequences else piece.replace(f"\\u{ord(stand_in):x}", character)
            pieces.append(piece)
        return pieces


def texts_of(value: object) -> Iterator[str]:
    """Every string in nested messages, keys too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from texts_of(item)


def _map_texts(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    return [_map_texts(item, change) for item in value] if isinstance(value, list | tuple) else value
