"""KeyDiff: Key Similarity-Based KV Cache Eviction (arXiv 2504.15364)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.eviction.base import Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class KeyDiff(Scorer):
    """Keeps the keys that are least like the mean direction. It needs no queries."""

    name = "keydiff"

    def score(self, head: "HeadView") -> "Tensor":
        from torch.nn.functional import normalize

        directions = normalize(head.keys, dim=-1)
        return -directions @ normalize(directions.mean(0), dim=0)
