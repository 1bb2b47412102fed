"""Turns a reply's tokens into text as they come, in whole characters and without any part of a stop string."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Those that a reply's text leaves out."""
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


class Detokenizer:
    """It decodes a few tokens before the new one too, since a tokenizer may drop the space that begins a text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, before: Sequence[int], stops: list[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window: list[int] = []
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):  # so as not to begin inside a character
            self._window = list(before[-count:])
            if not self._decoded().startswith(_UNFINISHED):
                break
        self._context, self._taken = len(self._window), len(self._decoded().rstrip(_UNFINISHED))
        self._held = ""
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

    def end(self) -> str:
        """All that was held back."""
        if self.has_stopped:
            return ""
        text = self._release(self._decoded()[self._taken :], may_stop=True)
        return text if self.has_stopped else text + self._give(len(self._held))

    def _release(self, new: str, *, may_stop: bool) -> str:
        old, self._held = len(self._held), self._held + new
        places = [self._held.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stops] if may_stop else []
        if found := [place for place in places if place >= 0]:
            self.has_stopped = True
            return self._give(min(found))
        beginnings = (
            place for place in range(len(self._held)) if any(s.startswith(self._held[place:]) for s in self._stops)
        )
        return self._give(next(beginnings, len(self._held)) if self._stops else len(self._held))

    def _give(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.released += count
        return text
