"""Turns output tokens into text incrementally, in whole characters and without any part of a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.reasoning import Part, ReasoningFormat
from kvfold.models.tokenization.vocabulary import special_tokens

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes each token with a few before it, since a tokenizer may drop the space that begins a text.

    The `spanning` stop strings are also matched against the raw text, in which hidden tokens are spelled out.
    tokenizers' `DecodeStream` is not used because Mistral's tokenizers are not built on that library.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        before: Sequence[int],
        stops: list[str],
        spanning: Sequence[str] = (),
    ) -> None:
        self._tokenizer, self._stops, self._spanning = tokenizer, stops, spanning
        self._recent_ids: list[int] = []
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):  # so as not to begin inside a character
            self._recent_ids = list(before[-count:])
            if not self._decoded().startswith(_UNFINISHED):
                break
        self._context, self._decoded_length = len(self._recent_ids), len(self._decoded().rstrip(_UNFINISHED))
        self._held = self._raw = ""
        self._raw_offsets: list[int] = []  # for each character of the raw text, its place in the text
        self.skips_whitespace = False
        """While it is set, leading whitespace is dropped."""
        self.released = 0
        """How many characters have been returned so far."""
        self.has_stopped = False

    @property
    def length(self) -> int:
        return self.released + len(self._held)

    def _decoded(self) -> str:
        if self._tokenizer is None:
            return ""
        return str(
            self._tokenizer.decode(self._recent_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """Append a token. Returns the new text, except for an unfinished character or a possible start of a stop."""
        if self._tokenizer is None:
            return ""
        self._recent_ids.append(token)
        text = self._decoded()
        whole = text.rstrip(_UNFINISHED)
        new, self._decoded_length = whole[self._decoded_length :], max(self._decoded_length, len(whole))
        if new and whole == text:
            self._recent_ids = self._recent_ids[self._context :]
            self._context, self._decoded_length = len(self._recent_ids), len(self._decoded())
        return self._release(new, may_stop=may_stop)

    def add_hidden(self, spelling: str, *, may_stop: bool = True) -> str:
        """Append a token that the text leaves out, but that a stop string may name. Returns the released text."""
        if not self._spanning:
            return ""
        self._raw += spelling
        self._raw_offsets += [self.length] * len(spelling)
        return self._match(0, len(spelling), may_stop=may_stop)

    def end(self) -> str:
        """Return the text that was held back, once no more tokens will come."""
        if self.has_stopped:
            return ""
        text = self._release(self._decoded()[self._decoded_length :], may_stop=True)
        self._decoded_length, self._raw, self._raw_offsets = len(self._decoded()), "", []
        return text if self.has_stopped else text + self._emit(len(self._held))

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
        """Search the last `new` characters of the text and `new_raw` of the raw text. Returns the released text."""
        matches, pending = _search(self._held, new, self._stops)
        if self._spanning:
            offsets = [offset - self.released for offset in (*self._raw_offsets, self.length)]
            raw_matches, raw_pending = _search(self._raw, new_raw, self._spanning)
            matches += [offsets[place] for place in raw_matches]
            pending = min(pending, offsets[raw_pending])
            self._raw, self._raw_offsets = self._raw[raw_pending:], self._raw_offsets[raw_pending:]
        self.has_stopped = may_stop and bool(matches)
        return self._emit(min(matches) if self.has_stopped else pending)

    def _emit(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.released += count
        return text


def _search(text: str, new: int, stops: Sequence[str]) -> tuple[list[int], int]:
    """Return the starts of the stop strings that end in the last `new` characters, and of the first partial one."""
    if not stops:
        return [], len(text)
    places = [text.find(stop, max(len(text) - new - len(stop) + 1, 0)) for stop in stops]
    beginnings = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in stops))
    return [place for place in places if place >= 0], next(beginnings, len(text))


class OutputFormat:
    """A tokenizer's special tokens and reasoning markers, which all of its requests share."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer
        self.special = {} if tokenizer is None else special_tokens(tokenizer)
        self.reasoning = None if tokenizer is None else ReasoningFormat(tokenizer)
        self.markers = self.reasoning.markers if self.reasoning else {}
        self._openings = {spelling[:2] for spelling in (*self.special.values(), *self.markers.values())}

    def spanning(self, stops: list[str]) -> list[str]:
        """Return the stop strings that may reach into a token which the text leaves out."""
        return [stop for stop in stops if any(opening in stop for opening in self._openings)]


class OutputDecoder:
    """Splits an output into content and, in a chat, reasoning. `add` and `end` return the new text of both.

    Stop strings apply to the content. Only a stop string that names a marker, such as "</think>", ends the reasoning.
    """

    def __init__(
        self, output_format: OutputFormat, prompt: Sequence[int], stops: list[str], *, continues_text: bool
    ) -> None:
        self._format = output_format
        self.content = Detokenizer(
            output_format.tokenizer, prompt if continues_text else [], stops, output_format.spanning(stops)
        )
        self._current = self._reasoning = self.content
        self._parser = (
            output_format.reasoning.parser(prompt)
            if output_format.reasoning and output_format.markers and not continues_text
            else None
        )
        if self._parser:
            named = [stop for stop in stops if any(marker in stop for marker in output_format.markers.values())]
            self._reasoning = Detokenizer(output_format.tokenizer, [], named, named)
            self._reasoning.skips_whitespace = True
        self._trailing = ""
        self.is_content = True
        """Whether the last token belongs to the content, and not to the reasoning."""

    @property
    def has_stopped(self) -> bool:
        return self._current.has_stopped

    def add(self, token: int, *, may_stop: bool = True, is_eos: bool = False) -> tuple[str, str]:
        output_format, part = self._format, self._parser.part_of(token) if self._parser else Part.CONTENT
        self.is_content = part is Part.CONTENT
        if part is Part.MARKUP or is_eos or token in output_format.special:
            spelling = output_format.special.get(token) or (
                output_format.reasoning.decode([token]) if output_format.reasoning else ""
            )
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
