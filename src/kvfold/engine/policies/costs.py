"""The cost model of a step."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Load(NamedTuple):
    """The work of one step. In the fluid model these are means, and so need not be whole numbers."""

    prefill: float = 0
    """The tokens that are prefilled."""
    decodes: float = 0
    attended: float = 0
    """The cached tokens that the decodes attend to."""
    pairs: float = 0
    """The pairs of a prefill token and a token that it attends to."""

    @property
    def tokens(self) -> float:
        return self.prefill + self.decodes

    def times(self, factor: float) -> "Load":
        return Load(*(factor * part for part in self))


@dataclass(frozen=True)
class Costs:
    """A curve over a step's tokens, for the model's layers, plus seconds for each unit of the step's `Load`."""

    curve: tuple[tuple[float, float], ...]
    """Rising (tokens, seconds) points. It is flat before the first, linear between them, and extrapolated."""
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
        prefill, decodes, attended, pairs = load
        return self.prefill_s * prefill + self.decode_s * decodes + self.read_s * attended + self.pair_s * pairs

    def seconds(self, load: Load) -> float:
        return self.layers(load.tokens) + self.linear(load)
