"""Turns output tokens into text incrementally, in whole characters and without any part of a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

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
        *,
        keeps_stop: bool = False,
    ) -> None:
        self._tokenizer, self._stops, self._spanning, self._keeps_stop = tokenizer, stops, spanning, keeps_stop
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
        self.whitespace: str | None = None
        """The characters that count as such, if not all do."""
        self.released = 0
        """How many characters have been returned so far."""
        self.stop_string: str | None = None
        """The one that has ended the text."""

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None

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

    def add_text(self, text: str, may_stop: bool = True) -> str:
        """Append a text that stands for a token. Returns the released text."""
        return self._release(text, may_stop=may_stop)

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
            new = new.lstrip(self.whitespace)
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
            matches += [(offsets[start], offsets[end], stop) for start, end, stop in raw_matches]
            pending = min(pending, offsets[raw_pending])
            self._raw, self._raw_offsets = self._raw[raw_pending:], self._raw_offsets[raw_pending:]
        if not (may_stop and matches):
            return self._emit(pending)
        start, end, self.stop_string = min(matches)
        return self._emit(end if self._keeps_stop else start)

    def _emit(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.released += count
        return text


def _search(text: str, new: int, stops: Sequence[str]) -> tuple[list[tuple[int, int, str]], int]:
    """Return the stop strings that end in the last `new` characters, with their spans, and where a partial starts."""
    if not stops:
        return [], len(text)
    places = [text.find(stop, max(len(text) - new - len(stop) + 1, 0)) for stop in stops]
    beginnings = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in stops))
    matches = [(place, place + len(stop), stop) for place, stop in zip(places, stops, strict=True) if place >= 0]
    return matches, next(beginnings, len(text))
