"""Ada-KV, in kvpress's variant, whose total is exact."""

from dataclasses import dataclass

from kvfold.methods.base import Method, Paper
from kvfold.methods.eviction.base import HeadAllocator, Scorer


@dataclass(frozen=True, kw_only=True)
class AdaKV(HeadAllocator):
    """A layer's heads compete for its budget."""

    name = "adakv"
    papers = (
        Paper(
            "Ada-KV",
            "2407.11550",
            "Feng et al.",
            "Ada-KV: Optimizing KV Cache Eviction by Adaptive Budget Allocation for Efficient LLM Inference",
            recipe="adakv+snapkv(keep=0.25)",
        ),
    )

    floor: float = 0.2
    """The share of the budget that each head is sure of."""

    def check(self) -> None:
        self.require("floor", 0 <= self.floor <= 1, "from 0 to 1")

    def conflict(self, other: Method) -> str | None:
        if isinstance(other, Scorer) and not other.comparable:
            return f"it compares scores between heads, which those of {other.name} do not allow"
        return None

    def reserved(self, budget: int) -> int:
        return max(1, int(self.floor * budget)) if self.floor else 0
