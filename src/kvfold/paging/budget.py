"""How many tokens a head may hold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenBudget:
    """How many tokens each row of a batch may keep after a forward pass."""

    budgets: NDArray[np.float64]
    """The mean tokens per head, for each row. Infinity evicts nothing."""
    is_prefill: bool
    """A prefill ends by evicting down to the budget. While decoding, a head may first use up its slack."""
    is_share: bool = False
    """Whether the budgets come from the scorer's option `keep`, and are to be met exactly."""
