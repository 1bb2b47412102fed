"""MiniCache: KV Cache Compression in Depth Dimension for Large Language Models (arXiv 2405.14366)."""

import math
from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.quant.quantized import Q4
from kvfold.paging.layout import CODE_BLOCK, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat


@dataclass(frozen=True, kw_only=True)
class MiniCache(CodedFormat):
    """In the model's upper half, neighbouring layers share the direction of each key and value."""

    name = "minicache"

    bits: int = 16
    t: float = 0.6
    """How far the direction lies from the lower layer's towards the upper one's."""
    gamma: float = 0.05
    """The share of the tokens, those that differ most, that are not merged."""
    start: float = 0.5
    """The share of the layers below the first pair."""

    def check(self) -> None:
        self._require("bits", self.bits in (2, 4, 8, 16), "2, 4, 8 or 16")
        for option in ("t", "gamma", "start"):
            self._require(option, 0 <= getattr(self, option) <= 1, "from 0 to 1")

    def other_layouts(self, head: HeadShape) -> Layouts:
        if self.bits < 16:
            return Q4(key_bits=self.bits, value_bits=self.bits, sinks=self.sinks, recent=self.recent).layouts(head)
        pages = (PageFormat.plain(head.half_dtype, PAGE_TOKENS, width) for width in head.padded_widths)
        keys, values = (Layout(page, head.half_dtype, self.sinks, self.recent, CODE_BLOCK) for page in pages)
        return keys, values

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        """Of a merged layer."""
        ranges = (self.bits < 16) * 4 * (width / PAGE_TOKENS if are_keys else 1)
        exact = math.ceil(self.gamma * PAGE_TOKENS - 1e-9) / PAGE_TOKENS * (4 * width + 2)
        return heads * (width * self.bits / 8 + ranges + exact + 4) / 2

    def _mean_token_bytes(self, width: int, *, are_keys: bool) -> float:
        plain = width * (self.bits + (self.bits < 16) * 32 / PAGE_TOKENS) / 8
        return self.start * plain + (1 - self.start) * super()._mean_token_bytes(width, are_keys=are_keys)
