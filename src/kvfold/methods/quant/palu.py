"""Palu: Compressing KV-Cache with Low-Rank Projection (arXiv 2407.21118)."""

import math
from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat


@dataclass(frozen=True, kw_only=True)
class Palu(CodedFormat):
    """Groups of KV heads share a latent, whose rank follows each projection's importance."""

    name = "palu"

    rank: float = 0.7
    """The share of the full rank that is kept."""
    group: int = 4
    bits: int = 16

    def check(self) -> None:
        self._require("rank", 0 < self.rank <= 1, "the share to keep, above 0 and at most 1")
        self._require("group", 1 <= self.group <= 64, "from 1 to 64")
        self._require("bits", self.bits == 16 or 2 <= self.bits <= 8, "from 2 to 8, or 16")

    @property
    def calibrated_as(self) -> str:
        return f"palu(group={self.group})"

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        return heads * width * self.rank * self.bits / 8 + 4 * (self.bits < 16) * math.ceil(heads / self.group)
