"""What a method that changes attention can do to a cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from kvfold.kernels.backend import SparseAttend
from kvfold.models.forward_context import ModuleOverrides
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.indexing import Indices
from kvfold.paging.pool import Pool

if TYPE_CHECKING:
    from kvfold.cache.forward_batch import ForwardBatch
    from kvfold.cache.groups import KVCacheGroup


@dataclass(frozen=True)
class Step:
    """One group of layers in one pass."""

    heads: GroupCache
    layers: list[int]
    sequences: Indices
    """As in a `Plan`."""
    prompt: Indices | None
    """What the rows' lengths will be at the end of the prompt, if the pass reads one."""

    def by_head(self, numbers: Indices) -> Indices:
        """[sequences, layers, KV heads]"""
        return numbers.reshape(len(self.sequences), self.heads.layers, self.heads.kv_heads, *numbers.shape[1:])

    @property
    def offsets(self) -> Indices:
        """Of a sequence's new tokens."""
        return np.arange(self.sequences[:, 2].max())

    def spans(self) -> Iterator[tuple[int, int, slice]]:
        """For each sequence with new tokens: its number, and their row and columns."""
        for sequence, (row, start, count) in enumerate(self.sequences.tolist()):
            if count:
                yield sequence, row, slice(start, start + count)


class Reader:
    """It is shared by a cache and its forks. Whatever belongs to a text lies in the heads."""

    layers: frozenset[int] = frozenset()
    """Those that it acts on, which are grouped apart from the others."""
    is_sparse = False
    """Whether it needs a kernel that takes a `Sparsity`."""
    undoes_rotary = False

    def make_heads(self, pool: Pool, group: "KVCacheGroup", rows: int) -> GroupCache | None:
        """If they are of a kind of its own."""
        return None

    def equip(self, heads: GroupCache, group: "KVCacheGroup") -> None:
        """Adds to heads that have just been made."""

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        return attend

    def overrides(self, batch: "ForwardBatch", *, is_decoding: bool) -> ModuleOverrides:
        """What the model's modules do instead of their own `forward`, during one pass."""
        return {}


def blend(output: Tensor, sums: Tensor, bias: Tensor) -> Tensor:
    """Merges by log-sum-exp. `sums` are a state's weighted values and, last, its total weight. Times exp(`bias`), that
    is relative to the weight of all that `output` has seen. An empty state changes nothing.
    """
    total = sums[..., -1:].clamp(min=1e-30)
    share = (total.log() + bias.unsqueeze(-1)).sigmoid() * (sums[..., -1:] > 0)
    return output + share.nan_to_num() * (sums[..., :-1] / total - output)
