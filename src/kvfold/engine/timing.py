"""Running estimates of how long an engine's work takes, for preemption, store deadlines and the cluster's router."""

import numpy as np
from numpy.typing import NDArray

# The weight that a measurement keeps when the next one comes.
_RATE_DECAY, _STEP_DECAY = 0.9, 0.995
_PRIOR_STEPS = 0.5
_STEPS_AT_ONCE = 64  # NumPy would take 4% of a step's Python for each


class Rate:
    """Seconds per unit of work, with recent measurements weighted most."""

    def __init__(self) -> None:
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: float) -> None:
        self._seconds, self._units = _RATE_DECAY * self._seconds + seconds, _RATE_DECAY * self._units + units

    def of(self, units: float) -> float:
        return units * self._seconds / self._units if self._units else 0.0


class StepTimes:
    """Fits a step's seconds as a constant, plus a cost for each decode and for each prefill token."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 4))
        self._recent: list[tuple[int, int, int, float]] = []

    def add(self, decodes: int, prefilled: int, seconds: float) -> None:
        self._recent.append((1, decodes, prefilled, seconds))
        if len(self._recent) == _STEPS_AT_ONCE:
            self._sums, self._recent = self._with_recent(), []

    def _with_recent(self) -> NDArray[np.float64]:
        rows = np.array(self._recent[:]).reshape(-1, 4)
        # By relative error, or long prompts would decide it all.
        weights = _STEP_DECAY ** np.arange(len(rows))[::-1] / rows[:, 3].clip(1e-6) ** 2
        return np.asarray(_STEP_DECAY ** len(rows) * self._sums + (rows[:, :3].T * weights) @ rows)

    def fitted(self, decode_s: float, token_s: float) -> list[float]:
        """Return the three costs. The prior is `decode_s` for the constant, and `token_s` for the other two."""
        prior, sums = np.array([decode_s, token_s, token_s]).clip(1e-6), self._with_recent()
        weights = _PRIOR_STEPS / prior**2
        costs: list[float] = (
            np.linalg.solve(sums[:, :3] + np.diag(weights), sums[:, 3] + weights * prior).clip(1e-7).tolist()
        )
        return costs
