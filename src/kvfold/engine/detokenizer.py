"""Turns a reply's tokens into text as they come, in whole characters and without any part of a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.reasoning import Part, ReasoningFormat
from kvfold.models.tokenization.vocabulary import special_tokens

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """It decodes a few tokens before the new one too, since a tokenizer may drop the space that begins a text.

    The `spanning` stop strings are also matched against the raw text, in which hidden tokens are spelled out.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        before: Sequence[int],
        stops: list[str],
        spanning: Sequence[str] = (),
    ) -> None:
        self._tokenizer, self._stops, self._spanning = tokenizer, stops, spanning
        self._window: list[int] = []
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):  # so as not to begin inside a character
            self._window = list(before[-count:])
            if not self._decoded().startswith(_UNFINISHED):
                break
        self._context, self._taken = len(self._window), len(self._decoded().rstrip(_UNFINISHED))
        self._held = self._raw = ""
        self._raw_offsets: list[int] = []  # for each character of the raw text, its place in the text
        self.skips_whitespace = False
        """While it is set, leading whitespace is dropped."""
        self.released = 0
        """How many characters have been given out."""
        self.has_stopped = False

    @property
    def length(self) -> int:
        return self.released + len(self._held)

    def _decoded(self) -> str:
        if self._tokenizer is None:
            return ""
        return str(self._tokenizer.decode(self._window, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """The text that is now certain."""
        if self._tokenizer is None:
            return ""
        self._window.append(token)
        text = self._decoded()
        whole = text.rstrip(_UNFINISHED)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if new and whole == text:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decoded())
        return self._release(new, may_stop=may_stop)

    def add_hidden(self, spelling: str, *, may_stop: bool = True) -> str:
        """Takes a token that the text leaves out, but that a stop string may name."""
        if not self._spanning:
            return ""
        self._raw += spelling
        self._raw_offsets += [self.length] * len(spelling)
        return self._match(0, len(spelling), may_stop=may_stop)

    def end(self) -> str:
        """All that was held back."""
        if self.has_stopped:
            return ""
        text = self._release(self._decoded()[self._taken :], may_stop=True)
        self._taken, self._raw, self._raw_offsets = len(self._decoded()), "", []
        return text if self.has_stopped else text + self._give(len(self._held))

    def _release(self, new: str, *, may_stop: bool) -> str:
        if self.skips_whitespace:
            new = new.lstrip()
            self.skips_whitespace = not new
        old, self._held = len(self._held), self._held + new
        if self._spanning:
            self._raw += new
            self._raw_offsets += range(self.released + old, self.length)
        return self._match(len(new), len(new), may_stop=may_stop)

    def _match(self, new: int, new_raw: int, *, may_stop: bool) -> str:
        """Looks for stop strings that end in the last `new` characters of the text, or `new_raw` of the raw text."""
        found, pending = _search(self._held, new, self._stops)
        if self._spanning:
            offsets = [offset - self.released for offset in (*self._raw_offsets, self.length)]
            raw_found, raw_pending = _search(self._raw, new_raw, self._spanning)
            found += [offsets[place] for place in raw_found]
            pending = min(pending, offsets[raw_pending])
            self._raw, self._raw_offsets = self._raw[raw_pending:], self._raw_offsets[raw_pending:]
        self.has_stopped = may_stop and bool(found)
        return self._give(min(found) if self.has_stopped else pending)

    def _give(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.released += count
        return text


def _search(text: str, new: int, stops: Sequence[str]) -> tuple[list[int], int]:
    """Where stop strings begin that end in the last `new` characters, and from where on one may still begin."""
    if not stops:
        return [], len(text)
    places = [text.find(stop, max(len(text) - new - len(stop) + 1, 0)) for stop in stops]
    beginnings = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in stops))
    return [place for place in places if place >= 0], next(beginnings, len(text))


class ReplyFormat:
    """What all the replies of one tokenizer share."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer
        self.special = {} if tokenizer is None else special_tokens(tokenizer)
        self.reasoning = None if tokenizer is None else ReasoningFormat(tokenizer)
        self.markers = self.reasoning.markers if self.reasoning else {}
        self._openings = {spelling[:2] for spelling in (*self.special.values(), *self.markers.values())}

    def spanning(self, stops: list[str]) -> list[str]:
        """The stop strings that may reach into a token which the text leaves out."""
        return [stop for stop in stops if any(opening in stop for opening in self._openings)]


class ReplyDecoder:
    """Decodes a reply into its answer and, in a chat, its reasoning. Its methods return what is new of both.

    Stop strings are meant for the answer. Only one that names a marker, such as "</think>", ends the reasoning.
    """

    def __init__(self, form: ReplyFormat, prompt: Sequence[int], stops: list[str], *, continues_text: bool) -> None:
        self._form = form
        self.content = Detokenizer(form.tokenizer, prompt if continues_text else [], stops, form.spanning(stops))
        self._current = self._reasoning = self.content
        self._parser = form.reasoning.parser(prompt) if form.reasoning and form.markers and not continues_text else None
        if self._parser:
            named = [stop for stop in stops if any(marker in stop for marker in form.markers.values())]
            self._reasoning = Detokenizer(form.tokenizer, [], named, named)
            self._reasoning.skips_whitespace = True
        self._trailing = ""
        self.is_content = True
        """Whether the last token belongs to the answer."""

    @property
    def has_stopped(self) -> bool:
        return self._current.has_stopped

    def add(self, token: int, *, may_stop: bool = True, is_eos: bool = False) -> tuple[str, str]:
        form, part = self._form, self._parser.part_of(token) if self._parser else Part.CONTENT
        self.is_content = part is Part.CONTENT
        if part is Part.MARKUP or is_eos or token in form.special:
            spelling = form.special.get(token) or (form.reasoning.decode([token]) if form.reasoning else "")
            return self._routed(self._current.add_hidden(spelling, may_stop=may_stop))
        target, earlier = self.content if self.is_content else self._reasoning, ("", "")
        if target is not self._current:
            earlier, self._current = self.end(), target
            target.skips_whitespace = not target.length
        text, reasoning = self._routed(target.add(token, may_stop=may_stop))
        return earlier[0] + text, earlier[1] + reasoning

    def end(self) -> tuple[str, str]:
        return self._routed(self._current.end())

    def _routed(self, text: str) -> tuple[str, str]:
        if self._current is self.content:
            return text, ""
        text = self._trailing + text
        self._trailing = text[len(text.rstrip()) :]  # only pads the closing tag, unless more follows
        return "", text.rstrip()
