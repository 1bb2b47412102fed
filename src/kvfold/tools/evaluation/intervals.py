"""Means with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_Z = 1.96
_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None
    high: float | None
    """None where one sample gives no interval."""
    n: int

    def exp(self) -> "Estimate":
        low, high = (None if bound is None else math.exp(bound) for bound in (self.low, self.high))
        return Estimate(math.exp(self.mean), low, high, self.n)

    def text(self, style: str) -> str:
        return f"{self.mean:{style}}" + ("" if self.low is None else f" ({self.low:{style}} to {self.high:{style}})")


def is_clearly_below(estimate: Estimate, other: Estimate) -> bool:
    """Whether the 95% interval of their difference, combined from their intervals as by Newcombe, excludes zero."""
    if estimate.high is None or other.low is None:
        return False
    return other.mean - estimate.mean > math.hypot(estimate.high - estimate.mean, other.mean - other.low)


def proportion(outcomes: Sequence[bool]) -> Estimate:
    """Return a proportion with Wilson's interval, which is valid at 0 and at 1 too."""
    n, mean = len(outcomes), sum(outcomes) / len(outcomes)
    centre, shrink = mean + _Z**2 / (2 * n), 1 + _Z**2 / n
    spread = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return Estimate(mean, max((centre - spread) / shrink, 0.0), min((centre + spread) / shrink, 1.0), n)


def bootstrap(blocks: Sequence[Sequence[float]]) -> Estimate:
    """Return a mean by resampling whole blocks, as nearby tokens, or questions on one document, are not independent."""
    sums, sizes = np.array([math.fsum(block) for block in blocks]), np.array([len(block) for block in blocks])
    mean, n = float(sums.sum() / sizes.sum()), int(sizes.sum())
    if len(blocks) < 2:
        return Estimate(mean, None, None, n)
    drawn = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    low, high = np.quantile(sums[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975]).tolist()
    return Estimate(mean, low, high, n)
