"""Uneven budgets. The mean over heads and layers stays the scorer's."""

from dataclasses import dataclass

from kvfold.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class AdaKV(Method):
    """Ada-KV (arXiv 2407.11550): a layer's heads compete for its budget."""

    name = "adakv"
    axis = "head allocator"

    floor: float = 0.2
    """The share of the budget that each head is sure of."""

    def check(self) -> None:
        self._require("floor", 0 <= self.floor <= 1, "from 0 to 1")

    def reserved(self, budget: int) -> int:
        return max(1, int(self.floor * budget)) if self.floor else 0


@dataclass(frozen=True, kw_only=True)
class Pyramid(Method):
    """PyramidKV (arXiv 2406.02069): the budget falls linearly from the first layer to the last."""

    name = "pyramid"
    axis = "layer allocator"

    beta: float = 20.0
    """The last layer gets the mean budget divided by this."""

    def check(self) -> None:
        self._require("beta", self.beta >= 1, "at least 1")

    def budget_of(self, layer: int, layers: int, mean: float, tokens: int, protected: int) -> int:
        """Every layer gets the mean if the last one's budget would not hold the protected tokens."""
        first = min(2 * mean - mean / self.beta, tokens - protected)
        last = 2 * mean - first
        if layers == 1 or not first >= last >= protected:
            return round(mean)
        return round(first - layer * (first - last) / (layers - 1))
