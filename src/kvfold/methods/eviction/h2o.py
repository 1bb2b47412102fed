"""H2O."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import Needs, Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class H2O(Scorer):
    """Keeps the newest tokens, and those with the largest sum of attention from all queries so far."""

    name = "h2o"
    papers = (
        Paper(
            "H2O",
            "2306.14048",
            "Zhang et al.",
            "H2O: Heavy-Hitter Oracle for Efficient Generative Inference of Large Language Models",
            recipe="h2o(budget=512)",
        ),
    )
    needs = Needs(total_attention=True)
    continuous = True

    recent: int | None = None  # type: ignore[assignment]
    """By default half of the budget."""

    def protected(self, budget: int) -> tuple[int, int]:
        return self.sinks, max(budget - self.sinks, 0) // 2 if self.recent is None else self.recent

    def score(self, head: HeadView) -> Tensor:
        return head.total_attention
