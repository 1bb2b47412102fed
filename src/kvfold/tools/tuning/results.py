"""What `kvfold.tune` returns."""

from dataclasses import dataclass

from kvfold.tools.evaluation.intervals import Estimate

LEAST_KL = 1e-4
"""Losses below it count as equal."""


@dataclass(frozen=True)
class Trial:
    recipe: str
    bytes: int
    """The most after any step."""
    offloaded_bytes: int
    ratio: float
    kl: Estimate
    speed: float
    """Of decoding, as a multiple of the stock cache's."""
    f1: float | None = None

    def beats(self, other: "Trial") -> bool:
        """Speeds within a tenth of each other are too close to tell."""
        own, theirs = ((max(one.kl.mean, LEAST_KL), one.bytes, one.offloaded_bytes > 0) for one in (self, other))
        is_as_good = all(first <= second for first, second in zip(own, theirs, strict=True))
        return is_as_good and own != theirs and self.speed >= 0.9 * other.speed


@dataclass(frozen=True)
class Tuning:
    recipe: str | None
    """The winner. If nothing meets all the demands there is none, and `problem` says what would do."""
    problem: str | None
    confirmation: Trial | None
    """The winner on a passage that the search did not see, unless it was interrupted first."""
    frontier: list[Trial]
    """Those that no other beats in quality, bytes and speed at once, the smallest first."""
    trials: list[Trial]
    model: str
    dtype: str
    machine: str
    context: int
    max_bytes: int
    seconds: float
    was_interrupted: bool
    notes: list[str]
