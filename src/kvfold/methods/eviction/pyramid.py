"""PyramidKV."""

from dataclasses import dataclass

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import LayerAllocator


@dataclass(frozen=True, kw_only=True)
class Pyramid(LayerAllocator):
    """The budget falls linearly from the first layer to the last."""

    name = "pyramid"
    papers = (
        Paper(
            "PyramidKV",
            "2406.02069",
            "Cai et al.",
            "PyramidKV: Dynamic KV Cache Compression based on Pyramidal Information Funneling",
            recipe="pyramid+snapkv(keep=0.25)",
        ),
    )

    beta: float = 20.0
    """The last layer gets the mean budget divided by this."""

    def check(self) -> None:
        self.require("beta", self.beta >= 1, "at least 1")

    def budget_of(self, layer: int, layers: int, mean: float, tokens: int, protected: int) -> int:
        """Every layer gets the mean if the last one's budget would not hold the protected tokens."""
        first = min(2 * mean - mean / self.beta, tokens - protected)
        last = 2 * mean - first
        if layers == 1 or not first >= last >= protected:
            return round(mean)
        return round(first - layer * (first - last) / (layers - 1))
