"""Longformer's attention, in a causal form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.attention.band import BandMethod, attend_to_band
from kvfold.methods.attention.base import AttentionStep
from kvfold.methods.base import Paper
from kvfold.paging.layout import MAX_TOKENS

if TYPE_CHECKING:
    from kvfold.kernels.backend import SparseAttend


@dataclass(frozen=True, kw_only=True)
class Longformer(BandMethod[None]):
    """Every token sees the global tokens and a window. The cache holds only what later tokens will see."""

    name = "longformer"
    papers = (Paper("Longformer", "2004.05150", "Beltagy et al.", "Longformer: The Long-Document Transformer"),)

    window: int = 512
    """The keys in a query's window, counting the token itself."""
    dilation: int = 1
    """The distance from one of those keys to the next."""
    globals: int = 4
    """The first tokens, which every query sees."""

    def check(self) -> None:
        self.require("dilation", 1 <= self.dilation <= 64, "from 1 to 64")
        most = MAX_TOKENS // self.dilation
        self.require("window", 1 <= self.window <= most, f"from 1 to {most}")
        self.require("globals", 0 <= self.globals <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")

    @property
    def band(self) -> tuple[int, int]:
        return self.globals, self.dilation * (self.window - 1)

    def wrap(self, attend: SparseAttend, step: AttentionStep[None]) -> SparseAttend:
        return attend_to_band(attend, step, self.dilation)
