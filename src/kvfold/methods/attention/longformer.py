"""Longformer: The Long-Document Transformer (arXiv 2004.05150), in a causal form."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_TOKENS


@dataclass(frozen=True, kw_only=True)
class Longformer(Method):
    """Every token sees the global tokens and a window. The cache holds only what later tokens will see."""

    name = "longformer"
    axis = "pattern"

    window: int = 512
    """Keys, with the token's own."""
    dilation: int = 1
    """From one of them to the next."""
    globals: int = 4
    """The first tokens."""

    def check(self) -> None:
        self._require("dilation", 1 <= self.dilation <= 64, "from 1 to 64")
        most = MAX_TOKENS // self.dilation
        self._require("window", 1 <= self.window <= most, f"from 1 to {most}")
        self._require("globals", 0 <= self.globals <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")

    @property
    def band(self) -> tuple[int, int]:
        """How many of the first tokens are seen, and how far back the window reaches."""
        return self.globals, self.dilation * (self.window - 1)
