"""Tells a reply's reasoning from its answer, token by token.

transformers' `ResponseParser` knows only the checkpoints that ship a response template, works on one tokenizer
backend, and drops text that is in none of a template's fields. So only the tags are taken from such a template.
"""

import enum
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.vocabulary import added_tokens

_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_HARMONY = (_CHANNEL, _MESSAGE, "<|start|>", "<|end|>", "<|constrain|>")
_PROMPT_TAIL = 8  # tokens at the end of a prompt, within which a template may have begun the reply
_LONGEST_HEADER = 64
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class Part(enum.Enum):
    CONTENT = enum.auto()
    REASONING = enum.auto()
    MARKUP = enum.auto()


class _Block(NamedTuple):
    label: str
    """Ordinary text that follows the opening token, such as Gemma's "thought"."""
    closing: int


class ReasoningFormat:
    """The tokens with which a vocabulary marks reasoning: a pair of tags, or gpt-oss's harmony channels."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, spellings = tokenizer, added_tokens(tokenizer)
        ids = {spelling: token for token, spelling in spellings.items()}
        self.is_harmony = _CHANNEL in ids and _MESSAGE in ids
        self.blocks: dict[int, _Block] = {}
        for opening, closing in (*_TAGS, *_declared_tags(tokenizer)):
            first = max((spelling for spelling in ids if opening.startswith(spelling)), key=len, default=None)
            if first and closing in ids and not self.is_harmony:
                self.blocks[ids[first]] = _Block(opening.removeprefix(first), ids[closing])
        tokens = [*self.blocks, *(block.closing for block in self.blocks.values())]
        tokens += [ids[spelling] for spelling in _HARMONY if self.is_harmony and spelling in ids]
        self.markers = {token: spellings[token] for token in tokens}

    def parser(self, prompt: Sequence[int]) -> "HarmonyParser | TagParser":
        return (HarmonyParser if self.is_harmony else TagParser)(self, prompt[-_PROMPT_TAIL:])

    def start_in(self, prompt: Sequence[int]) -> int | None:
        """Return where a prompt's last tokens open a block of reasoning, which later turns may leave out."""
        tail = range(max(len(prompt) - _PROMPT_TAIL, 0), len(prompt))
        return next((place for place in tail if prompt[place] in self.blocks), None)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))


def _declared_tags(tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, str]]:
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for name in ("reasoning_content", "reasoning", "thinking"):
        opening, closing = (fields.get(name, {}).get(side) for side in ("open", "close"))
        if isinstance(opening, str) and isinstance(closing, str):
            yield opening.strip(), closing.strip()


class TagParser:
    """Only a block that opens the reply is reasoning. A tag in the middle of an answer is part of the answer."""

    recipient = None

    def __init__(self, form: ReasoningFormat, prompt_tail: Sequence[int]) -> None:
        self._form, self._may_open = form, True
        self.closing: int | None = None
        """The token that ends the open block."""
        self._label = ""
        tags = [token for token in prompt_tail if token in form.markers]
        is_closed = bool(tags) and tags[-1] not in form.blocks
        after = prompt_tail[list(prompt_tail).index(tags[-1]) + 1 :] if is_closed else []
        self.has_closed_in_prompt = is_closed and not form.decode(after).strip()
        """Whether the template has written an empty block, which switches reasoning off."""
        for place, token in enumerate(prompt_tail):
            if (block := form.blocks.get(token)) and form.decode(prompt_tail[place + 1 :]).strip() in ("", block.label):
                self.closing, self._may_open = block.closing, False

    def part_of(self, token: int) -> Part:
        if token == self.closing:
            self.closing = None
            return Part.MARKUP
        if self.closing is not None:
            if self._label and self._label.startswith(text := self._form.decode([token]).strip()):
                self._label = self._label.removeprefix(text)
                return Part.MARKUP
            self._label = ""
            return Part.REASONING
        if self._may_open:
            if block := self._form.blocks.get(token):
                self._label, self.closing, self._may_open = block.label, block.closing, False
                return Part.MARKUP
            self._may_open = not self._form.decode([token]).strip()
        return Part.CONTENT


class HarmonyParser:
    """A reply is a series of `<|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>`, begun by the prompt."""

    closing = None

    def __init__(self, form: ReasoningFormat, prompt_tail: Sequence[int]) -> None:
        self._form, self._part = form, Part.CONTENT
        self._header: list[int] = []
        self.recipient: str | None = None
        """The function that the current message calls."""
        for token in prompt_tail:
            self.part_of(token)
        if _CHANNEL not in form.decode(self._header) and self._part is Part.MARKUP:
            self._part = Part.CONTENT  # so that a reply which names no channel is not lost

    def part_of(self, token: int) -> Part:
        marker = self._form.markers.get(token)
        if marker == _MESSAGE:
            header, self._header = self._form.decode(self._header), []
            is_reasoning = header.rpartition(_CHANNEL)[2].strip().startswith("analysis") or "to=" in header
            self.recipient = (recipient := _RECIPIENT.search(header)) and recipient[1]
            self._part = Part.REASONING if is_reasoning else Part.CONTENT
            return Part.MARKUP
        if marker:
            self._part, self.recipient = Part.MARKUP, None
        elif len(self._header) >= _LONGEST_HEADER:
            self._part, self._header = Part.CONTENT, []
        if self._part is Part.MARKUP:
            self._header.append(token)
        return self._part
