"""The thresholds of WAIT and Nested WAIT, and the memory that they need (arXiv 2504.11320)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvfold.engine.policies.costs import Load
from kvfold.engine.policies.fluid import Demand, Fluid

MOST_SEGMENTS = 10
_MOST_THRESHOLD = 100_000
_MOST_CARRIED = 0.99


@dataclass(frozen=True)
class Thresholds:
    counts: tuple[int, ...]
    """The threshold of each type or segment, or 0 where no request is expected."""
    memory: float
    """The memory in use when every stage is full."""
    running: float
    step_s: float
    keeps_up: bool
    """Whether fewer requests arrive during such a step than it takes in."""
    buffer: float = 0
    """The memory for the requests that wait between segments."""


def boundaries_for(demand: Demand, segments: int | None = None) -> tuple[int, ...]:
    """Return each segment's last stage: the distinct lengths if they are few, and otherwise equal parts."""
    lengths = np.unique(demand.decodes)
    if segments is None and len(lengths) <= MOST_SEGMENTS:
        return tuple(lengths.tolist())
    count = segments or MOST_SEGMENTS
    return tuple(sorted({math.ceil(int(lengths[-1]) * part / count) for part in range(1, count + 1)}))


def _total(loads: Sequence[Load], counts: Sequence[int]) -> Load:
    return Load(*(np.array(counts) @ np.array(loads)).tolist())


def wait_thresholds(types: Sequence[Fluid], capacity: float, given: Sequence[int] | None = None) -> Thresholds:
    """Return the smallest thresholds that keep up or, if none fit in `capacity`, the last that were tried."""
    counts = tuple(given or [1] * len(types))
    while True:
        step = types[0].costs.seconds(_total([fluid.load for fluid in types], counts))
        memory = math.fsum(count * fluid.work for count, fluid in zip(counts, types, strict=True))
        needed = [min(fluid.demand.rate * step, _MOST_THRESHOLD) for fluid in types]
        raised = tuple(max(count, math.floor(least) + 1) for count, least in zip(counts, needed, strict=True))
        if given or raised == counts or memory > capacity or max(raised) > _MOST_THRESHOLD:
            running = float(np.dot(counts, [fluid.load.decodes + 1 for fluid in types]))
            return Thresholds(counts, memory, running, step, keeps_up=raised == counts)
        counts = raised


def tail_exponent(share: float, before: int, count: int) -> float:
    """Return θ of a queue that in every step gains each of `before` requests with chance `share`, and loses `count`."""

    def drift(theta: float) -> float:
        return before * (theta + math.log(share + (1 - share) * math.exp(-theta))) - count * theta

    low, high = 0.0, 1.0
    while drift(high) < 0:
        high *= 2
    for _ in range(60):
        low, high = (middle, high) if drift(middle := (low + high) / 2) < 0 else (low, middle)
    return low


class Segments:
    """Ranges of stages. The first begins with the prefill, and the last takes all longer outputs too."""

    def __init__(self, fluid: Fluid, boundaries: Sequence[int]) -> None:
        self._fluid, demand, footprint = fluid, fluid.demand, fluid.footprint
        self.widths: list[int] = []
        """The decode stages of each segment."""
        self.shares: list[float] = []
        """For each segment, the share of the previous segment's requests that reach it."""
        self._work: list[float] = []
        self._loads: list[Load] = []
        self._entry_sizes: list[float] = []
        entered = len(demand.prompts)
        for before, last in zip([-1, *boundaries], boundaries, strict=False):
            prompts, first = demand.prompts[demand.decodes > before], max(before + 1, 1)
            if not len(prompts):
                break
            self.widths.append(last - first + 1)
            self.shares.append(len(prompts) / entered)
            entered, attended = len(prompts), float(footprint.kept_over(prompts, first, last).mean())
            self._work.append(float(footprint.work(prompts, before + 1, last).mean()))
            self._entry_sizes.append(float(footprint.size(prompts, max(before, 0)).mean()))
            prefill = fluid.load if before < 0 else Load()
            self._loads.append(prefill._replace(decodes=self.widths[-1], attended=attended))

    def thresholds(
        self, capacity: float, horizon_s: float, risk: float, given: Sequence[int] | None = None
    ) -> Thresholds:
        """Return the smallest thresholds that keep up or, if none fit in `capacity`, the last that were tried."""
        for first in range(1, _MOST_THRESHOLD + 1):
            counts = list(given[: len(self.shares)] if given else [first])
            for share in self.shares[len(counts) :]:
                counts.append(min(math.floor(share * counts[-1]) + 1, counts[-1]))
            step, memory = self._fluid.costs.seconds(_total(self._loads, counts)), float(np.dot(counts, self._work))
            keeps_up = self._fluid.demand.rate * step < counts[0] and all(self._each(counts, _drains))
            if given or keeps_up or memory > capacity:
                break
        buffer = self._buffer(counts, horizon_s, risk) if all(self._each(counts, _drains)) else 0
        return Thresholds(tuple(counts), memory, counts[0] + float(np.dot(counts, self.widths)), step, keeps_up, buffer)

    def _each(self, counts: Sequence[int], measure: Callable[[float, int, int], float]) -> list[float]:
        return list(map(measure, self.shares[1:], counts, counts[1:]))

    def _buffer(self, counts: Sequence[int], horizon_s: float, risk: float) -> float:
        """Return the buffer with which memory stays in bounds over the horizon, except with probability `risk`."""
        lengths, shortest_step = len(np.unique(self._fluid.demand.decodes)), self._fluid.costs.layers(1)
        tail = math.log(lengths * (1 + horizon_s / shortest_step) / risk)

        def queued(share: float, before: int, count: int) -> float:
            return count + (tail / tail_exponent(share, before, count) if count < before else 0)

        return float(np.dot(self._entry_sizes[1:], self._each(counts, queued)))

    def _spread(self, margin: float) -> list[float]:
        """Return the requests in each segment, if one enters the first in every step."""
        carried = np.cumprod([1, *(min(share + margin, _MOST_CARRIED) for share in self.shares[1:])])
        return [float(requests) for requests in np.maximum(self.widths, 1) * carried]

    def caps(self, total: int, margin: float) -> tuple[int, ...]:
        """Return the most requests in each segment of the capped form, with `total` running."""
        spread = self._spread(margin)
        return tuple(max(round(total * requests / sum(spread)), 1) for requests in spread)

    def total_for(self, per_step: float, margin: float) -> int:
        """Return the total whose caps let this many requests enter in each step."""
        return max(math.floor(per_step * sum(self._spread(margin))), 1)


def _drains(share: float, before: int, count: int) -> bool:
    return count >= before or count > share * before
