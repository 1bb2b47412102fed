"""How long a step takes."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Load(NamedTuple):
    """What a step does. In the fluid model these are means, and so need not be whole."""

    prefill: float = 0
    """Tokens of prompts."""
    decodes: float = 0
    read: float = 0
    """The cached tokens of the decoding requests."""
    pairs: float = 0
    """Of a prompt's token and a cached token that it attends to."""

    @property
    def tokens(self) -> float:
        return self.prefill + self.decodes

    def times(self, factor: float) -> "Load":
        return Load(*(factor * part for part in self))


@dataclass(frozen=True)
class Costs:
    """A curve over the step's tokens, which is the model's own layers, and seconds for each unit of its load."""

    curve: tuple[tuple[float, float], ...]
    """Tokens and seconds, in order. It is straight between them, level before the first, and goes on past the last."""
    prefill_s: float = 0
    decode_s: float = 0
    read_s: float = 0
    pair_s: float = 0

    @cached_property
    def knots(self) -> list[float]:
        return [tokens for tokens, _ in self.curve]

    @cached_property
    def last_slope(self) -> float:
        if len(self.curve) < 2:
            return 0
        (before, begin), (last, end) = self.curve[-2:]
        return max((end - begin) / (last - before), 0)

    def layers(self, tokens: float) -> float:
        place = bisect.bisect_right(self.knots, tokens)
        left, begin = self.curve[max(place - 1, 0)]
        if not place:
            return begin
        if place == len(self.curve):
            return begin + self.last_slope * (tokens - left)
        right, end = self.curve[place]
        return begin + (end - begin) * (tokens - left) / (right - left)

    def linear(self, load: Load) -> float:
        prefill, decodes, read, pairs = load
        return self.prefill_s * prefill + self.decode_s * decodes + self.read_s * read + self.pair_s * pairs

    def seconds(self, load: Load) -> float:
        return self.layers(load.tokens) + self.linear(load)
