"""KVzip: Query-Agnostic KV Cache Compression with Context Reconstruction (arXiv 2505.23416)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.eviction.base import Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class KVzip(Scorer):
    """Keeps what the model attends to when it is made to repeat the text, over all layers and heads together.

    It runs once a prompt has been prefilled; `cache/replay.py` does the repeating.
    """

    name = "kvzip"

    sinks: int = 4
    chunk: int = 2048
    """Tokens that are repeated in one pass."""

    def check(self) -> None:
        self._require("chunk", self.chunk >= 1, "at least 1")

    def score(self, head: "HeadView") -> "Tensor":
        return head.replay_attention
