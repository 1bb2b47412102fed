"""Scissorhands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import Needs, Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class Scissorhands(Scorer):
    """Keeps the tokens that the most of the last queries gave more than an even share of their attention."""

    name = "scissorhands"
    papers = (
        Paper(
            "Scissorhands",
            "2305.17118",
            "Liu et al.",
            "Scissorhands: Exploiting the Persistence of Importance Hypothesis for LLM KV Cache Compression "
            "at Test Time",
            recipe="scissorhands(budget=512)",
        ),
    )
    continuous = True

    recent: int = 10
    slack: int | None = 0
    history: int = 400
    """How many queries vote."""
    drop: float = 0.5
    """The share of the budget that each cut removes."""

    def check(self) -> None:
        self.require("history", 1 <= self.history <= 4096, "from 1 to 4096")
        self.require("drop", 0 < self.drop < 1, "between 0 and 1")

    @property
    def needs(self) -> Needs:
        return Needs(last_queries=self.history)

    def cut_to(self, count: int, budget: int) -> int:
        dropped = max(1, int(self.drop * budget))
        return budget - (budget - count) % dropped

    def score(self, head: HeadView) -> Tensor:
        return head.recent_votes
