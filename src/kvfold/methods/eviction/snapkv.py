"""SnapKV."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import Needs, Scorer
from kvfold.methods.lazy import functional

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class SnapKV(Scorer):
    """Keeps the last `window` tokens, and the neighbourhoods that they attend to."""

    name = "snapkv"
    papers = (
        Paper(
            "SnapKV",
            "2404.14469",
            "Li et al.",
            "SnapKV: LLM Knows What You are Looking for Before Generation",
            recipe="snapkv(keep=0.25)",
        ),
    )

    window: int = 32
    kernel: int = 5
    """How many neighbouring tokens are pooled."""
    pooling: str = "avg"

    def check(self) -> None:
        self.require("window", 1 <= self.window <= 4096, "from 1 to 4096")
        self.require("kernel", 1 <= self.kernel <= 255 and self.kernel % 2 == 1, "an odd number from 1 to 255")
        self.require("pooling", self.pooling in ("avg", "max"), "avg or max")

    @property
    def needs(self) -> Needs:
        return Needs(last_queries=self.window)

    def protected(self, budget: int) -> tuple[int, int]:
        return self.sinks, max(self.window, self.recent)

    def score(self, head: HeadView) -> Tensor:
        # The window's own tokens are left out before pooling, or their large weights would leak into their neighbours.
        attention = head.recent_attention * (head.positions < head.tokens_seen - self.window)
        neighbourhoods = functional.pad(attention, (self.kernel // 2,) * 2).unfold(0, self.kernel, 1)
        return neighbourhoods.mean(-1) if self.pooling == "avg" else neighbourhoods.amax(-1)
