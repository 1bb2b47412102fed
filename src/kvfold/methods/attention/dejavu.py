"""Deja Vu: Contextual Sparsity for Efficient LLMs at Inference Time (arXiv 2310.17157)."""

from dataclasses import dataclass

from kvfold.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class DejaVu(Method):
    """A decode step computes only the query heads and the neurons that predictors choose. It saves no bytes."""

    name = "dejavu"
    axis = "routing"

    heads: float = 0.8
    """The share to compute."""
    neurons: float = 0.75
    dense_layers: int = 2
    """The first layers compute everything, as does the last."""

    def check(self) -> None:
        for option in ("heads", "neurons"):
            self._require(option, 0 < getattr(self, option) <= 1, "above 0 and at most 1")
        self._require("dense_layers", 1 <= self.dense_layers <= 10_000, "from 1 to 10000")

    @property
    def calibrated_as(self) -> str:
        return self.name
