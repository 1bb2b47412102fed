"""KeyDiff."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.lazy import functional

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class KeyDiff(Scorer):
    """Keeps the keys that are least like the mean direction. It needs no queries."""

    name = "keydiff"
    papers = (
        Paper(
            "KeyDiff",
            "2504.15364",
            "Park et al.",
            "KeyDiff: Key Similarity-Based KV Cache Eviction for Long-Context LLM Inference "
            "in Resource-Constrained Environments",
            recipe="keydiff(keep=0.25)",
        ),
    )

    def score(self, head: HeadView) -> Tensor:
        directions = functional.normalize(head.keys, dim=-1)
        return -directions @ functional.normalize(directions.mean(0), dim=0)
