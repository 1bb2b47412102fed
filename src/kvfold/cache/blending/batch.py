"""A forward pass that computes only some of its tokens, and takes the others' keys and values from passages."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from kvfold.cache.blending.reader import PassageReader
from kvfold.cache.blending.sources import LoadedPassage
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.layer_tokens import Observer
from kvfold.cache.limits import unlimited
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.kernels.backend import Attend
from kvfold.models.hf_attention import AttentionCall
from kvfold.paging.indexing import Indices, all_valid, on_device


class BlendBatch(ForwardBatch):
    """One row. Attention and the cache get all the `covered` positions, and the model only the `computed` ones.

    Both rise. Each covered position is computed or lies in a passage. They may have gaps only for an `observer`.
    """

    def __init__(
        self,
        kv_cache: PagedKVCache,
        prompt: Indices,
        passages: Sequence[LoadedPassage],
        covered: Indices,
        computed: Indices,
        observer: Observer | None = None,
    ) -> None:
        super().__init__(
            kv_cache,
            all_valid(1, len(covered)),
            unlimited(1, True),
            token_ids=prompt[computed].tolist(),
            prompt_lengths=np.array([len(prompt)]),
            deferred=None if observer else 0,
            observer=observer,
        )
        self.count, self._covered, self._computed = len(computed), covered, computed
        self._computed_slots = np.searchsorted(covered, computed)
        parts = (passage.within(int(covered[0]), int(covered[-1]) + 1) for passage in passages)
        self._readers = [PassageReader(part) for part in parts if part]
        self._buffers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def flat_positions(self) -> Indices:
        return self._computed

    def _plan(self, group: int) -> Attend:
        attend: Any = super()._plan(group)
        if self._kv_config.group_backends[group].takes_query_tokens:
            return functools.partial(attend, query_tokens=self._computed_slots)
        return functools.partial(_attend_with_all_queries, attend, self._computed_slots)

    def attend(self, call: AttentionCall) -> Tensor:
        group = self.kv_cache.places[call.layer][0]
        if group not in self._buffers:  # each layer is stored, or observed, before the next one needs them
            keys, values = (
                side.new_empty(*side.shape[:2], len(self._covered), side.shape[3]) for side in (call.keys, call.values)
            )
            self._buffers[group] = keys, values
        keys, values = self._buffers[group]
        for reader in self._readers:
            first = int(np.searchsorted(self._covered, reader.passage.start))
            tokens = slice(first, first + len(reader.passage))
            reader.read_keys(call.layer, keys[0, :, tokens])
            reader.read_values(call.layer, values[0, :, tokens])
        slots = on_device(self._computed_slots, keys.device)
        keys[:, :, slots], values[:, :, slots] = call.keys, call.values
        return super().attend(replace(call, keys=keys, values=values))


def _attend_with_all_queries(
    attend: Attend, query_tokens: Indices, layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """For a backend that needs a query for each token. The others are zeros, and their outputs are dropped."""
    slots = on_device(query_tokens, queries.device)
    padded = queries.new_zeros(*queries.shape[:2], keys.shape[2], queries.shape[3])
    padded[:, :, slots] = queries
    output, log_sum_exp = attend(layer, padded, keys, values, **options)
    return output[:, slots], log_sum_exp[:, slots]
