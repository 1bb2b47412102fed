"""`depth`: only the routed tokens go through a layer's attention, and only they are stored."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kvfold.methods.attention.readers.base import Reader
from kvfold.models.forward_context import ModuleOverrides
from kvfold.models.module_overrides import hidden_states, on_some_tokens
from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices, Mask, on_device, ranges
from kvfold.paging.pool import Pool

if TYPE_CHECKING:
    from kvfold.cache.forward_batch import ForwardBatch
    from kvfold.cache.groups import KVCacheGroup

ALWAYS_ROUTED = 4  # the first tokens, which are attention sinks


def margins(router: Tensor, hidden: Tensor) -> Tensor:
    """A token is routed through attention unless this is negative. The router's last number is its bias."""
    return hidden.float() @ router[:-1] + router[-1]


class RoutedGroupCache(GroupCache):
    """Every token has its position written down."""

    evicts = True

    def take_routed(self, new: NewKV, routed: Mask) -> None:
        """`routed` has an entry for each of the arrivals' rows."""
        owners, positions = ranges(self.seen[new.heads], self.seen[new.heads] + new.counts)
        counts, device = np.bincount(owners[routed], minlength=len(new.heads)), new.keys.device
        if routed.any():
            rows = on_device(np.flatnonzero(routed), device)
            self.append(new.heads, counts, new.keys[rows], new.values[rows])
            self.write_positions().append(
                new.heads, counts, on_device(positions[routed, None].astype(np.int32), device)
            )
        self.evicted[new.heads] += new.counts - counts

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        before = self.written_positions.nbytes if self.written_positions else 0
        return super().bytes_after(heads, counts, least) - before + self._written().bytes_after(heads, counts)


class DepthReader(Reader):
    def __init__(self, routers: dict[int, tuple[torch.nn.Module, Tensor]]) -> None:
        """By layer, with its attention."""
        self._routers, self.layers = routers, frozenset(routers)

    def make_heads(self, pool: Pool, group: "KVCacheGroup", rows: int) -> GroupCache:
        return RoutedGroupCache(
            pool, group.layouts, sequences=rows, layers=len(group.layers), kv_heads=group.shape.kv_heads
        )

    def overrides(self, batch: "ForwardBatch", *, is_decoding: bool) -> ModuleOverrides:
        def route(layer: int, router: Tensor, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            hidden = hidden_states(arguments, options)
            wanted = (margins(router, hidden.detach()) >= 0).cpu().numpy() | (
                batch.positions[:, 0].numpy() < ALWAYS_ROUTED
            )
            order = batch.select_tokens(layer, wanted)
            return on_some_tokens(forward, arguments, options, order)

        return {module: functools.partial(route, layer, router) for layer, (module, router) in self._routers.items()}
