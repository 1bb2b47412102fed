"""An attention method of your own. Importing this file makes `triangle+q4` a recipe.

KVFOLD_PLUGINS=examples/triangle.py kvfold bench MODEL --recipe triangle --context 4096

It is the pattern of TriangleMix (arXiv 2507.21526). In the deeper layers, a prompt's tokens attend only to the sinks
and a window, so their prefill is linear in its length. The prompt's last tokens, and all decoded ones, see everything.
"""

from dataclasses import dataclass

import numpy as np

from kvfold.attention import AttentionMethod


@dataclass(frozen=True, kw_only=True)
class Triangle(AttentionMethod):
    name = "triangle"
    depends_on_passes = False  # a chunked prefill gives the same pages, so texts can share their prefixes

    dense_layers: int = 16
    sinks: int = 8
    window: int = 512
    last: int = 128

    def check(self):
        for option in ("window", "last"):
            self.require(option, getattr(self, option) >= 1, "at least 1")
        self.require("sinks", self.sinks >= 0, "at least 0")

    def acts_on(self, layer):
        return layer >= self.dense_layers

    def context_len(self, prompt_len):
        return max(prompt_len - self.last, 0)

    def wrap(self, attend, step):
        if step.prompt_lengths is None:
            return attend
        sees_all = step.positions >= step.prompt_lengths[:, None] - self.last
        return step.restrict(attend, np.where(sees_all, 0, step.positions - self.window + 1), self.sinks)
