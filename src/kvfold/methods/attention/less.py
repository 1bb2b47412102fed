"""Get More with LESS: Synthesizing Recurrence with KV Cache Compression for Efficient LLM Inference
(arXiv 2402.09398).
"""

from dataclasses import dataclass

from kvfold.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class Less(Method):
    """What the scorer evicts is added to a small linear state, which attention reads too."""

    name = "less"
    axis = "residue"

    rank: int = 8
    hidden: int = 32
    """The width of the feature maps' inner layer."""

    def check(self) -> None:
        self._require("rank", 1 <= self.rank <= 256, "from 1 to 256")
        self._require("hidden", 1 <= self.hidden <= 1024, "from 1 to 1024")

    @property
    def calibrated_as(self) -> str:
        return f"less(rank={self.rank}, hidden={self.hidden})"
