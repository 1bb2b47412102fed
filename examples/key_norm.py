"""A scorer of your own. Importing this file makes `knorm(keep=0.5)+adakv+q4` a recipe.

KVFOLD_PLUGINS=examples/key_norm.py kvfold eval MODEL --recipe "knorm(keep=0.5)"
"""

from dataclasses import dataclass

import kvfold


@dataclass(frozen=True, kw_only=True)
class KeyNorm(kvfold.Scorer):
    name = "knorm"

    order: float = 2.0

    def score(self, head):
        return -head.keys.norm(self.order, dim=-1)  # short keys tend to draw the most attention
