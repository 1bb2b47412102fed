"""ZipCache: Accurate and Efficient KV Cache Quantization with Salient Token Identification (arXiv 2405.14256)."""

import math
from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat

BLOCK_TOKENS = 80
_STEP_TOKENS = 16  # what a kernel decodes at once


@dataclass(frozen=True, kw_only=True)
class ZipCache(CodedFormat):
    """The tokens that probe queries attend to least get few bits. Nothing is evicted."""

    name = "zipcache"
    page_tokens = BLOCK_TOKENS
    is_blockwise = True

    high_bits: int = 4
    low_bits: int = 2
    low: float = 0.4
    """The share of the tokens that get `low_bits`."""
    probes: float = 0.1
    """The share of a pass's queries that judge the tokens."""

    def check(self) -> None:
        self._require("high_bits", 1 <= self.high_bits <= 8, "from 1 to 8")
        self._require("low_bits", 1 <= self.low_bits <= self.high_bits, "from 1 to high_bits")
        is_whole = 0 <= self.low <= 1 and abs(self.low * BLOCK_TOKENS - self.low_tokens) < 1e-6
        self._require("low", is_whole, "0, 0.2, 0.4, 0.6, 0.8 or 1")
        self._require("probes", 0 < self.probes <= 1, "above 0 and at most 1")

    @property
    def low_tokens(self) -> int:
        return round(self.low * BLOCK_TOKENS / _STEP_TOKENS) * _STEP_TOKENS

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        words = (math.ceil(width * bits / 32) for bits in (self.low_bits, self.high_bits))
        return 4 * heads * (self.low * next(words) + (1 - self.low) * next(words) + (not are_keys))

    def header_bytes(self, heads: int, width: int, *, are_keys: bool) -> int:
        return heads * width * (4 if are_keys else 2) * (1 + (0 < self.low < 1))
