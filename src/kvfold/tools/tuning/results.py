"""What `kvfold.tune` returns."""

from dataclasses import dataclass, field

from kvfold.models.weights.formats import LOSSLESS
from kvfold.tools.evaluation.intervals import Estimate

LEAST_KL = 1e-4
"""Losses below it count as equal."""


@dataclass(frozen=True)
class Trial:
    recipe: str
    bytes: int
    """The cache's largest size after any step."""
    offloaded_bytes: int
    ratio: float
    kl: Estimate
    speed: float
    """The decode speed, as a multiple of the baseline cache's."""
    f1: float | None = None

    def beats(self, other: "Trial") -> bool:
        """Whether this trial dominates `other`. Speeds within a tenth of each other count as equal."""
        ours, theirs = (
            (max(trial.kl.mean, LEAST_KL), trial.bytes, trial.offloaded_bytes > 0) for trial in (self, other)
        )
        is_as_good = all(first <= second for first, second in zip(ours, theirs, strict=True))
        return is_as_good and ours != theirs and self.speed >= 0.9 * other.speed


@dataclass(frozen=True)
class WeightsTrial:
    weights: str
    bytes: int
    kl: Estimate | None
    """Against the lossless model. None for that model itself, and if it does not fit in memory."""
    recipe: str | None
    """The best beside them. None if nothing met the demands, or if they lose too much to be worth a search."""
    total_kl: float | None


@dataclass(frozen=True)
class Tuning:
    recipe: str | None
    """The winner. If nothing meets all the demands there is none, and `problem` says what would do."""
    problem: str | None
    confirmation: Trial | None
    """The winner on a passage that the search did not see, unless it was interrupted first."""
    frontier: list[Trial]
    """The trials that no other beats in quality, bytes and speed at once, the smallest first."""
    trials: list[Trial]
    model: str
    dtype: str
    machine: str
    context: int
    max_bytes: int
    seconds: float
    was_interrupted: bool
    notes: list[str]
    weights: str = LOSSLESS
    """Those that the trials ran on. The trials' losses come on top of theirs."""
    weights_trials: list[WeightsTrial] = field(default_factory=list)
