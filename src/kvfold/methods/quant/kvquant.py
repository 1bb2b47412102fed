"""KVQuant: Towards 10 Million Context Length LLM Inference with KV Cache Quantization (arXiv 2401.18079)."""

import math
from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat


@dataclass(frozen=True, kw_only=True)
class KVQuant(CodedFormat):
    """Keys from before the rotary embedding, codes from a table weighted by Fisher information, and outliers."""

    name = "kvquant"

    bits: int = 3
    outliers: float = 0.01
    sinks: int = 1

    def check(self) -> None:
        self._require("bits", self.bits in (2, 3, 4), "2, 3 or 4")
        self._require("outliers", 0 <= self.outliers <= 0.1, "a share from 0 to 0.1")

    @property
    def calibrated_as(self) -> str:
        return f"kvquant(outliers={self.outliers})"

    def value_outliers(self, channels: int) -> int:
        """At each end of a token: the numbers at or beyond its quantile."""
        return math.floor(self.outliers / 2 * (channels - 1)) + 1 if self.outliers else 0

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        channels = heads * width
        extra = self.outliers * channels if are_keys else 2 * self.value_outliers(channels) + 1
        return channels * self.bits / 8 + 4 * extra
