"""`less`: the state of what a scorer has evicted."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.kernels.backend import SparseAttend
from kvfold.methods.attention import Less
from kvfold.methods.attention.readers.base import Reader, Step, blend
from kvfold.methods.eviction.evictor import EvictingGroupCache
from kvfold.methods.eviction.trackers import Residue
from kvfold.models.probe import LayerShape
from kvfold.paging.group_cache import GroupCache

if TYPE_CHECKING:
    from kvfold.cache.groups import KVCacheGroup


@dataclass(frozen=True)
class Kernels:
    """The paper's feature maps. The first axis is the KV head."""

    query_inner: Tensor
    query_outer: Tensor
    key_inner: Tensor
    key_outer: Tensor
    key_mixing: Tensor
    log_scale: Tensor
    """Of the state's weight, for each query head. Scores are not shifted, so it may lie far from 0."""

    @staticmethod
    def shapes(part: Less, shape: LayerShape) -> dict[str, tuple[int, ...]]:
        heads, group, inner, outer = (
            shape.kv_heads,
            shape.group,
            (shape.query_width, part.hidden),
            (part.hidden, part.rank),
        )
        return {
            "query_inner": (heads, group, *inner),
            "query_outer": (heads, group, *outer),
            "key_inner": (heads, *inner),
            "key_outer": (heads, *outer),
            "key_mixing": (heads, part.rank, part.rank),
            "log_scale": (heads, group, 1),
        }

    def of_queries(self, queries: Tensor) -> Tensor:
        """From [..., KV heads, group, tokens, width]."""
        return functional.gelu(functional.gelu(queries @ self.query_inner) @ self.query_outer).abs()

    def of_keys(self, keys: Tensor, head: int | slice = slice(None)) -> Tensor:
        inner = functional.gelu(functional.gelu(keys @ self.key_inner[head]) @ self.key_outer[head])
        return (inner + inner @ self.key_mixing[head]).abs()


class LessReader(Reader):
    def __init__(self, part: Less, kernels: dict[int, Kernels]) -> None:
        self._rank, self._kernels, self.layers = part.rank, kernels, frozenset(kernels)

    @torch.inference_mode(False)
    def equip(self, heads: GroupCache, group: "KVCacheGroup") -> None:
        assert isinstance(heads, EvictingGroupCache)

        def features(head: int, keys: Tensor) -> Tensor:
            place, kv_head = divmod(head % (len(group.layers) * group.shape.kv_heads), group.shape.kv_heads)
            padded = functional.pad(keys, (0, group.shape.query_width - keys.shape[1]))
            return self._kernels[group.layers[place]].of_keys(padded, kv_head)

        heads.residue = Residue(
            len(heads.evicted), self._rank, heads.values.layout.body.width, group.shape.device, features
        )

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        heads = step.heads
        assert isinstance(heads, EvictingGroupCache)
        if not heads.evicted.any():
            return attend

        def attend_with_state(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            assert heads.residue is not None
            # The scorer gets the log-sum-exp of the tokens that it has, as it does without a state.
            output, log_sum_exp = attend(layer, queries, keys, values, **options)
            kernels, by_kv_head = self._kernels[step.layers[layer]], (heads.kv_heads, -1)
            state = heads.residue.sums.unflatten(0, (-1, heads.layers, heads.kv_heads))[:, layer].unsqueeze(2)
            kept, kept_weight = (own.transpose(1, 2).unflatten(1, by_kv_head) for own in (output, log_sum_exp))
            with torch.autocast(queries.device.type, enabled=False):
                sums = kernels.of_queries(queries.float().unflatten(1, by_kv_head)) @ state
                kept.copy_(blend(kept, sums, kernels.log_scale - kept_weight))
            return output, log_sum_exp

        return attend_with_state
