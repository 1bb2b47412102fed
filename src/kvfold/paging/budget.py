"""How many tokens a head may hold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenBudget:
    """What the rows of a batch may hold once a pass has been stored."""

    budgets: NDArray[np.float64]
    """The mean tokens a head, for each row. Infinity evicts nothing."""
    is_prompt: bool
    """A prompt's pass ends with a cut. In a reply, a head may first use up its slack."""
    is_share: bool = False
    """Whether the budgets come from `keep`, and are to be met exactly."""
