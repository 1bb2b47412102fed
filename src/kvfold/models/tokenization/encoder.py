"""Tokenises a text of any length in little memory, and stops once it has enough tokens.

The `tokenizers` library takes hundreds of bytes for each character, and aborts the process when it runs out. So a
long text goes in overlapping windows, which are joined only where both agree on the tokens.
"""

import bisect
import functools
import math
import random
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.vocabulary import added_tokens, is_mistral_common, pattern_of

_WINDOW = 1 << 15  # characters
_OVERLAP = 1 << 10
_TOKENS_FOR_A_CUT = 16  # by which cutting a text in two may raise its count
_SAMPLES, _SAMPLE_LENGTH, _SAMPLE_MARGIN = 160, 192, 64

LONG_TEXT = 1 << 18
"""The length in characters from which `Encoder.least_tokens` is much cheaper than tokenising."""


class Beginning(list[int]):
    """The ids of only the beginning of a text."""


class Encoder:
    """Tokenises texts. Given `enough`, a method may stop early and return a `Beginning` with at least that many ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._is_fast = isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer)
        self._pipelines: dict[frozenset[int], _Pipeline] = {}

    def encode(self, text: str, enough: float = math.inf, *, add_special_tokens: bool = False) -> list[int]:
        """Return the tokenizer's own ids, in which the spelling of a control token is that token."""
        if len(text) > _WINDOW and self._is_fast:
            return self.encode_pieces([text], (), enough, add_special_tokens=add_special_tokens)
        if beginning := self.overflow(text, enough):
            return beginning
        if is_mistral_common(self._tokenizer):  # which takes every spelling as text
            ids, pattern = self._spelled
            pieces = [ids[piece] if place % 2 else piece for place, piece in enumerate(pattern.split(text))]
            return self.encode_pieces(pieces, (), add_special_tokens=add_special_tokens)
        return self._whole(text, add_special_tokens=add_special_tokens)

    def encode_pieces(
        self,
        pieces: Sequence[str | int],
        control: Collection[int],
        enough: float = math.inf,
        *,
        add_special_tokens: bool = False,
    ) -> list[int]:
        """Encodes texts and control ids in turn. No text yields one of the `control` ids."""
        before, after = self._frame if add_special_tokens else ([], [])
        ids, control = list(before), frozenset(control)
        for part in self._pipeline(control).encode(pieces) if self._is_fast else self._one_by_one(pieces, enough):
            if len(ids) >= enough or isinstance(part, Beginning):
                return Beginning(ids + part)
            ids += part
        return ids + after

    def _pipeline(self, control: frozenset[int]) -> "_Pipeline":
        if control not in self._pipelines:
            self._pipelines[control] = _Pipeline(self._tokenizer, control)
        return self._pipelines[control]

    def least_tokens(self, text: str) -> int:
        """A lower bound on the tokens of a long text, from random samples, in a time that does not grow with it.

        The densest quarter of the samples counts as empty. By the Dvoretzky-Kiefer-Wolfowitz inequality, the bound is
        then too high for about two texts in a billion, however unevenly their tokens are spread.
        """
        if len(text) < LONG_TEXT or not self._is_fast:
            return 0
        backend, length = self._pipeline(frozenset()).backend, _SAMPLE_LENGTH + 2 * _SAMPLE_MARGIN
        counts = []
        for start in random.Random(len(text)).sample(range(len(text) - length), _SAMPLES):
            window, first = _Window(backend, text, start, length), start + _SAMPLE_MARGIN
            counts.append(max(window.first_from(first + _SAMPLE_LENGTH) - window.first_from(first) - 1, 0))
        return sum(sorted(counts)[: _SAMPLES * 3 // 4]) * len(text) // (_SAMPLES * _SAMPLE_LENGTH)

    def overflow(self, text: str, enough: float) -> Beginning | None:
        """Return a rough `Beginning` if the text has over `enough` tokens, for backends that cannot join windows."""
        ids = Beginning()
        if len(text) > _WINDOW and enough < math.inf:
            for cuts, start in enumerate(range(0, len(text), _WINDOW), 1):
                ids += self._whole(text[start : start + _WINDOW])
                if len(ids) - cuts * _TOKENS_FOR_A_CUT >= enough:
                    del ids[-cuts * _TOKENS_FOR_A_CUT :]
                    return ids
        return None

    def _one_by_one(self, pieces: Sequence[str | int], enough: float) -> Iterator[list[int]]:
        options = {} if is_mistral_common(self._tokenizer) else {"split_special_tokens": True}
        for piece in pieces:
            if isinstance(piece, int):
                yield [piece]
            elif piece:
                yield self.overflow(piece, enough) or self._whole(piece, **options)

    def _whole(self, text: str, *, add_special_tokens: bool = False, **options: Any) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options).input_ids)

    @functools.cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        bare, framed = (self._whole("a", add_special_tokens=is_framed) for is_framed in (False, True))
        start = next((place for place in range(len(framed)) if framed[place : place + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    @functools.cached_property
    def _spelled(self) -> tuple[dict[str, int], Any]:
        ids = {spelling: token for token, spelling in added_tokens(self._tokenizer).items()}
        return ids, pattern_of(ids)


class _Pipeline:
    """A fast tokenizer's steps and vocabulary, in which the `control` tokens have secret spellings.

    One pass over a whole chat then treats the text beside a control token as the tokenizer does, for example in
    where SentencePiece adds a space. The vocabulary is shared, not copied.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, control: frozenset[int]) -> None:
        source = tokenizer.backend_tokenizer
        self.backend = backend = Tokenizer(source.model)
        backend.normalizer, backend.pre_tokenizer = source.normalizer, source.pre_tokenizer
        secret, added = secrets.token_hex(8), source.get_added_tokens_decoder()
        self._spellings = {token: f"<{secret}:{token}>" for token in control}
        for token in control:
            sides = {"lstrip": added[token].lstrip, "rstrip": added[token].rstrip}
            added[token] = AddedToken(self._spellings[token], normalized=False, **sides)
        backend.add_tokens(list(added.values()))
        self._real_ids = {backend.token_to_id(entry.content): [token] for token, entry in added.items()}
        # Unigram and word-level vocabularies hold their control tokens as ordinary pieces too.
        unknown = {tokenizer.unk_token_id, *(piece.id for piece in self._pieces_of("\U000e0fff"))}
        for token in control - unknown:
            if (spelling := source.model.id_to_token(token)) is not None:
                letters = [piece.id for letter in spelling for piece in self._pieces_of(letter)]
                self._real_ids[token] = [letter for letter in letters if letter not in control - unknown]

    def _pieces_of(self, text: str) -> Any:
        try:
            return self.backend.model.tokenize(text)
        except Exception:  # `tokenizers` raises nothing narrower when it has no token for what is unknown
            return []

    def encode(self, pieces: Sequence[str | int]) -> Iterator[list[int]]:
        text = "".join(piece if isinstance(piece, str) else self._spellings[piece] for piece in pieces)
        for ids in self._windows(text):
            is_same = self._real_ids.keys().isdisjoint(ids)
            yield ids if is_same else [real for token in ids for real in self._real_ids.get(token, (token,))]

    def _windows(self, text: str) -> Iterator[list[int]]:
        window, taken = _Window(self.backend, text, 0, _WINDOW), 0
        while window.end < len(text):
            start = window.start_of(window.first_from(window.end - _OVERLAP))
            following = _Window(self.backend, text, start, _WINDOW)
            # Each is trusted only away from where it was cut.
            middle = window.end - _OVERLAP * 3 // 4, window.end - _OVERLAP // 4
            (first, last), (other_first, other_last) = (map(side.first_from, middle) for side in (window, following))
            if (
                taken <= first < last
                and window.ids[first:last] == following.ids[other_first:other_last]
                and window.start_of(first) == following.start_of(other_first)
            ):
                yield window.ids[taken:first]
                window, taken = following, other_first
            else:
                first = max(first, taken)
                yield window.ids[taken:first]
                window, taken = _Window(self.backend, text, window.start, 2 * (window.end - window.start)), first
        yield window.ids[taken:]


class _Window:
    """The tokens of a stretch of a text. Positions count from the start of the whole text."""

    def __init__(self, backend: Tokenizer, text: str, start: int, length: int) -> None:
        self.start, self.end = start, min(start + length, len(text))
        # Unlike `encode`, it lets other threads run.
        self._encoding = backend.encode_batch([text[start : self.end]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def start_of(self, index: int) -> int:
        span = self._encoding.token_to_chars(index) if index < len(self.ids) else None
        return self.start + span[0] if span else self.end

    def first_from(self, position: int) -> int:
        return bisect.bisect_left(range(len(self.ids)), position, key=self.start_of)
