"""MInference 1.0: Accelerating Pre-filling for Long-Context LLMs via Dynamic Sparse Attention (arXiv 2407.02490)."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_TOKENS


@dataclass(frozen=True, kw_only=True)
class MInference(Method):
    """Each head reads a prompt in the sparse pattern that calibration found best for it. A reply reads everything."""

    name = "minference"
    axis = "pattern"

    budget: int = 1024
    """The keys that a query reads, in any pattern, beside those of its own tile of 64."""

    def check(self) -> None:
        self._require("budget", 128 <= self.budget <= MAX_TOKENS, f"from 128 to {MAX_TOKENS}")

    @property
    def calibrated_as(self) -> str:
        return self.name
