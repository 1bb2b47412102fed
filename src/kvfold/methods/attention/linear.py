"""Softmax on sinks and a window, and linear attention on the rest, after LoLCATs (arXiv 2410.10254).

The state may decay as in RetNet (arXiv 2307.08621), or be split by age as in Log-Linear Attention (arXiv 2506.04761).
"""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_TOKENS

KINDS = "plain", "retention", "log"


@dataclass(frozen=True, kw_only=True)
class Linear(Method):
    """A token that leaves the window is added to a state, and dropped."""

    name = "linear"
    axis = "pattern"

    kind: str = "plain"
    window: int = 64
    """Keys, with the token's own."""
    layers: int | str = "tolerant"
    """How many are converted, from the one that loses least: a number, `all`, or those that lose little."""
    prefix: int = 4
    """The first tokens stay in softmax."""
    features: int = 16

    def check(self) -> None:
        self._require("kind", self.kind in KINDS, "plain, retention or log")
        self._require("window", 1 <= self.window <= MAX_TOKENS, f"from 1 to {MAX_TOKENS}")
        is_known = self.layers >= 0 if isinstance(self.layers, int) else self.layers in ("all", "tolerant")
        self._require("layers", is_known, "a number from 0 up, all or tolerant")
        self._require("prefix", 0 <= self.prefix <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")
        self._require("features", 2 <= self.features <= 256 and self.features % 2 == 0, "even, and from 2 to 256")

    @property
    def band(self) -> tuple[int, int]:
        """How many of the first tokens are seen, and how far back the window reaches."""
        return self.prefix, self.window - 1

    @property
    def calibrated_as(self) -> str:
        return f"linear(kind={self.kind}, window={self.window}, features={self.features})"
