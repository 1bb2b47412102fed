"""`star` as a sparse pattern. The anchor's own keys serve every block, which causality makes the same as encoding it
again for each.
"""

from typing import Any

import numpy as np
from torch import Tensor

from kvfold.kernels.backend import SparseAttend, Sparsity
from kvfold.methods.attention import Star
from kvfold.methods.attention.readers.base import Reader, Step


class StarReader(Reader):
    is_sparse = True

    def __init__(self, part: Star, layers: frozenset[int], sinks: int) -> None:
        self._part, self.layers, self._sinks = part, layers, sinks

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        part, heads = self._part, step.heads
        if step.prompt is None or step.prompt.max() - part.query <= part.dense_tokens:
            return attend
        every = heads.numbers().ravel()
        context = np.repeat(step.prompt - part.query, len(every) // len(step.prompt))
        positions = heads.seen[:, None] + step.offsets
        blocks = np.where(positions < context[:, None], positions - positions % part.block, 0)
        first = step.by_head(heads.index_at(every, blocks))
        anchor = heads.index_at(every, np.full((len(every), 1), part.anchor_tokens))[:, 0]
        opening = step.by_head(np.maximum(anchor, min(self._sinks, part.anchor_tokens)))

        def attend_by_block(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            return attend(
                layer, queries, keys, values, sparsity=Sparsity(first[:, layer], opening[:, layer]), **options
            )

        return attend_by_block
