"""Expected Attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import Needs, Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class Expected(Scorer):
    """Keeps the tokens that Gaussian future queries would attend to, weighted by the size of their values."""

    name = "expected"
    papers = (
        Paper(
            "Expected Attention",
            "2510.00636",
            "Devoto et al.",
            "Expected Attention: KV Cache Compression by Estimating Attention from Future Queries Distribution",
            recipe="expected(keep=0.25)",
        ),
    )
    needs = Needs(query_moments=True)

    sinks: int = 4
    future: int = 512
    """How many coming positions the queries are averaged over."""
    epsilon: float = 0.0

    def check(self) -> None:
        self.require("future", 1 <= self.future <= 65536, "from 1 to 65536")
        self.require("epsilon", self.epsilon >= 0, "at least 0")

    def score(self, head: HeadView) -> Tensor:
        mean, covariance = head.future_queries(self.future)
        keys = head.keys
        logits = mean @ keys.T + (keys @ covariance * keys).sum(-1) / 2
        weights = logits.masked_fill(head.positions < self.sinks, -float("inf")).softmax(-1).mean(0)
        scores: Tensor = (weights.nan_to_num() + self.epsilon) * head.values.norm(dim=-1)
        return scores
