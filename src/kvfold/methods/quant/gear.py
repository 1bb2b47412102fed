"""GEAR: An Efficient KV Cache Compression Recipe for Near-Lossless Generative Inference of LLM (arXiv 2403.05527)."""

from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat
from kvfold.paging.layout import PAGE_TOKENS

GROUP = 64
"""Value channels that share a range."""

_MOST_RANK = 128


@dataclass(frozen=True, kw_only=True)
class Gear(CodedFormat):
    """Min-max codes, outliers as they are, and a low-rank term for what error is left."""

    name = "gear"
    is_blockwise = True

    bits: int = 2
    outliers: float = 0.02
    rank: int = 4
    rounds: int = 3
    backbone: str | None = None
    """ "kivi" or "kcvt". By default the first below 4 bits, as in the paper."""

    def check(self) -> None:
        self._require("bits", 2 <= self.bits <= 8, "from 2 to 8")
        self._require("outliers", 0 <= self.outliers <= 0.1, "a share from 0 to 0.1")
        self._require("rank", 0 <= self.rank <= _MOST_RANK, f"from 0 to {_MOST_RANK}")
        self._require("rounds", 1 <= self.rounds <= 100, "from 1 to 100")
        self._require("backbone", self.backbone in (None, "kivi", "kcvt"), "kivi or kcvt")

    @property
    def is_kcvt(self) -> bool:
        return self.backbone == "kcvt" if self.backbone else self.bits >= 4

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        if are_keys:
            ranges = 0 if self.is_kcvt else heads * width / PAGE_TOKENS
        else:
            ranges = 1 if self.is_kcvt else heads * (1 if width % GROUP else width // GROUP)
        return heads * (width * (self.bits / 8 + 4 * self.outliers) + 2 * min(self.rank, width)) + 4 * ranges

    def header_bytes(self, heads: int, width: int, *, are_keys: bool) -> int:
        return heads * width * (2 * min(self.rank, width) + 4 * (are_keys and self.is_kcvt))
