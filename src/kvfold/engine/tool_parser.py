"""Takes tool calls out of a reply's text as it is generated."""

import re
import uuid
from collections.abc import Collection

from kvfold.engine.request import ToolCall
from kvfold.models.tokenization.tool_formats import Schemas, ToolFormat
from kvfold.utils.errors import InputError
from kvfold.utils.json_values import checked_json

_FIRST_SIGN = 0xDC00
_FENCE = "```"
_HEAD_CHARACTERS = 512


class ToolParser:
    """A call is held back until it is whole and names a known tool. Otherwise it is released as the text it is.

    A marker that is a token in the vocabulary counts only as that token. It is passed in as its `sign`, a lone
    surrogate, which no decoded text holds.
    """

    def __init__(self, form: ToolFormat, schemas: Schemas, tokens: Collection[str], *, is_parallel: bool) -> None:
        self._format, self._schemas, self._is_parallel = form, schemas, is_parallel
        self.signs = {marker: chr(_FIRST_SIGN + place) for place, marker in enumerate(form.markers) if marker in tokens}
        self._spellings = {ord(sign): marker for marker, sign in self.signs.items()}
        self._opening = self.signs.get(form.opening, form.opening)
        self._ending = self.signs.get(form.closing, form.closing) or self._opening
        self._heads = form.heads(schemas)
        self._held, self._searched = "", 0
        self._opened: str | None = "" if form.is_bare else None
        """What came before the body that is being held: whitespace and the opening. None outside a call."""
        self._line, self._is_fenced = "", False
        self._follows_call = self._has_text = False
        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        self.has_stopped = False
        """Whether the reply has had the only call that it may have."""

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, list[ToolCall]]:
        """Return the text and the calls that are now certain."""
        self._held += text
        while not self.has_stopped and (self._find_call if self._opened is None else self._close_call)(is_last):
            pass
        released, self._text, self._calls = ("".join(self._text), self._calls), [], []
        return released

    def _find_call(self, is_last: bool) -> bool:
        before, opening, after = self._held.partition(self._opening)
        if not opening and not is_last:
            sizes = range(len(self._opening) - 1, 0, -1)
            before = next((before[:-size] for size in sizes if before.endswith(self._opening[:size])), before)
        # Whitespace beside a call only separates it.
        text = before if is_last and not opening else before.rstrip()
        self._release(text)
        self._held = self._held[len(text) :]
        if opening and (self._is_fenced or (self._format.is_bare and self._has_text)):
            self._release(before[len(text) :] + opening)
            self._held = after
        elif opening:
            self._opened, self._held, self._searched = before[len(text) :] + opening, after, 0
        return bool(opening)

    def _close_call(self, is_last: bool) -> bool:
        head = "".join(self._held[:_HEAD_CHARACTERS].translate(self._spellings).split())
        if not any(head.startswith(known) or known.startswith(head) for known in self._heads):
            return self._give_up()
        while (end := self._held.find(self._ending, self._searched)) >= 0:
            self._searched = end + 1
            if not self._format.is_inside_value(self._held[:end]):
                return self._take(end, len(self._ending) * bool(self._format.closing))
        return is_last and self._take(len(self._held), 0)

    def _take(self, end: int, closing: int) -> bool:
        try:
            parsed, rest = self._format.parse(self._held[:end].translate(self._spellings), self._schemas)
            calls = [ToolCall(_new_id(), name, checked_json(arguments, name)) for name, arguments in parsed]
        except (ValueError, RecursionError, InputError):
            return self._give_up()
        if not calls or any(call.name not in self._schemas for call in calls):
            return self._give_up()
        self._calls += calls if self._is_parallel else calls[:1]
        self._held, self._opened = rest + self._held[end + closing :], None
        self._follows_call, self.has_stopped = True, not self._is_parallel
        return True

    def _give_up(self) -> bool:
        self._release(self._opened or "")
        self._opened = None
        return True

    def _release(self, text: str) -> None:
        if self._follows_call and text:
            if not text.strip():
                return
            text, self._follows_call = "\n" * self._has_text + text.lstrip(), False
        self._text.append(text := text.translate(self._spellings))
        self._has_text |= bool(text.strip())
        # A call in a code block is an example.
        for piece in re.split("(\n)", text):
            was_fence = self._line.startswith(_FENCE)
            self._line = "" if piece == "\n" else (self._line + piece).lstrip()[: len(_FENCE)]
            self._is_fenced ^= self._line.startswith(_FENCE) and not was_fence


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
