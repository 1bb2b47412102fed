"""How many tokens a head may hold."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfold.recipe import Recipe


@dataclass(frozen=True)
class Quota:
    """What the rows of a batch may hold once a pass has been stored."""

    budgets: NDArray[np.float64]
    """The mean tokens a head, for each row. Infinity evicts nothing."""
    is_prompt: bool
    """A prompt's pass ends with a cut. In a reply, a head may first use up its slack."""
    is_share: bool = False
    """Whether the budgets come from `keep`, and are to be met exactly."""


def layer_budget(recipe: Recipe, layer: int, layers: int, mean: float, tokens: int) -> int:
    """The budget of one of `layers` layers that are alike, for a row that has seen `tokens`."""
    assert recipe.scorer is not None
    protected = sum(recipe.scorer.protected(0))
    if recipe.layer_allocator:
        budget = recipe.layer_allocator.budget_of(layer, layers, mean, tokens, protected)
    else:
        budget = int(mean + 1e-6)  # 0.29 * 100 is 28.999...
    return max(budget, protected, 1)
