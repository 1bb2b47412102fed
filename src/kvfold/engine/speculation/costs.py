"""What a decode step costs on this machine, and so what a drafted token is worth."""

from collections import deque

import numpy as np

# A first estimate, relative to a step of one sequence: for the step, a token, a cached token, and a cached token that
# a draft attends to.
_PRIOR = np.array([0.8, 0.08, 0.1 / 4096, 0.015 / 4096])
_PRIOR_WEIGHT = 0.02  # of one measured step
_REMEMBERED_STEPS = 128
_STEPS_BETWEEN_FITS = 8
_MARGIN = 1.15  # estimates are rough, and a step without drafts has less bookkeeping


class StepCosts:
    """Fits the seconds of recent decode steps to the terms of `_PRIOR`."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, ...]] = deque(maxlen=_REMEMBERED_STEPS)
        self._unfitted = 0
        self.seconds: list[float] = _PRIOR.tolist()

    @property
    def is_measured(self) -> bool:
        return bool(self._steps)

    def add(self, cached_lens: list[int], draft_lens: list[int], seconds: float) -> None:
        pairs = sum(cached * drafted for cached, drafted in zip(cached_lens, draft_lens, strict=True))
        self._steps.append((1, len(cached_lens) + sum(draft_lens), sum(cached_lens), pairs, max(seconds, 1e-6)))
        self._unfitted += 1
        if self._unfitted >= _STEPS_BETWEEN_FITS or len(self._steps) <= _STEPS_BETWEEN_FITS:
            self._fit()

    def _fit(self) -> None:
        steps = np.array(self._steps)
        relative = steps[:, :-1] * _PRIOR / steps[:, -1:]  # so that a step that was held up counts for little
        scale = 1 / np.median(relative.sum(1))
        relative *= scale
        factors = np.linalg.solve(
            relative.T @ relative + _PRIOR_WEIGHT * np.eye(len(_PRIOR)), relative.sum(0) + _PRIOR_WEIGHT
        )
        self.seconds, self._unfitted = (scale * _PRIOR * factors.clip(0.1)).tolist(), 0


class StepPlan:
    """The tokens that a step is expected to give, and its seconds. A draft is added only if it raises their ratio."""

    def __init__(self, costs: StepCosts, cached_lens: list[int], room: int) -> None:
        step_s, self._token_s, cached_s, self._pair_s = costs.seconds
        self._tokens = float(len(cached_lens))
        self._seconds = step_s + self._token_s * len(cached_lens) + cached_s * sum(cached_lens)
        self.room = room
        """How many more drafted tokens the step can take."""

    def draft_seconds(self, cached_len: int) -> float:
        """Return what one more drafted token adds to the step."""
        return self._token_s + self._pair_s * cached_len

    def pays(self, tokens: float, seconds: float) -> bool:
        return tokens * self._seconds > _MARGIN * seconds * self._tokens

    def add(self, tokens: float, seconds: float) -> None:
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
