"""Finds the indices of `minference`'s patterns for the prompt at hand."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.kernels.backend import SPARSE_BLOCK, SPARSE_TILE, Columns, SparseAttend, Sparsity
from kvfold.methods.attention.readers.base import Reader, Step
from kvfold.paging.indexing import Indices, Mask, on_device
from kvfold.paging.page_table import PageTable

PATTERNS = (("a-shape", 1 / 8), *(("vertical-slash", own) for own in (1 / 8, 1 / 2, 3 / 4)), ("block-sparse", 0))
"""Each with the share of the budget that goes to columns. A calibration stores indices into this."""

_LAST_QUERIES = 64
_FORCED_COLUMNS = 4
_BLOCKS_IN_TILE = SPARSE_TILE // SPARSE_BLOCK
_NO_COLUMN = np.iinfo(np.int32).max


class MInferenceReader(Reader):
    is_sparse = True

    def __init__(self, budget: int, patterns: dict[int, list[int]]) -> None:
        """`patterns` has each layer's, by query head."""
        self._budget, self._patterns, self.layers = budget, patterns, frozenset(patterns)

    def is_due(self, stored: Indices, counts: Indices) -> bool:
        """A short pass has too few queries to choose by, and a short text nothing to skip."""
        return bool(((counts >= _LAST_QUERIES) & (stored + counts > self._budget + SPARSE_TILE)).any())

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        if step.prompt is None or not self.is_due(step.by_head(step.heads.stored).max((1, 2)), step.sequences[:, 2]):
            return attend

        def attend_sparsely(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            with torch.autocast(queries.device.type, enabled=False):
                sparsity = self.find(step, layer, queries, keys, values, options["scale"], options.get("softcap", 0.0))
            return attend(layer, queries, keys, values, sparsity=sparsity, **options)

        return attend_sparsely

    def find(
        self, step: Step, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float
    ) -> Sparsity:
        heads, numbers, patterns = step.heads, step.heads.numbers(layer), self._patterns[step.layers[layer]]
        stored, group, size = (
            heads.stored[numbers],
            queries.shape[1] // heads.kv_heads,
            (len(numbers), queries.shape[1]),
        )
        places = stored[..., None] + step.offsets
        first = places - places % SPARSE_TILE
        tiles, longest = len(step.offsets) // SPARSE_TILE + 2, int(places.max()) + 1
        blocks = np.zeros((*size, tiles, -(-longest // SPARSE_TILE) * _BLOCKS_IN_TILE), bool)
        most = min(max(int(PATTERNS[own][1] * self._budget) for own in patterns), longest)
        indices = np.full((*size, most), _NO_COLUMN, np.int32)
        gathered = [own.new_zeros(*size, most, own.shape[-1], dtype=torch.float32) for own in (keys, values)]
        for sequence, row, span in step.spans():
            for kv_head, head in enumerate(numbers[sequence].tolist()):
                held, members = int(stored[sequence, kv_head]), range(kv_head * group, (kv_head + 1) * group)
                if not self.is_due(np.array(held), np.array(span.stop - span.start)):
                    first[sequence, kv_head] = 0
                    continue
                own_keys = _tokens(heads.keys, head, keys[row, kv_head, span], np.arange(held + span.stop - span.start))
                for member in members:
                    asking = queries[row, member, span].float() * scale
                    chosen, columns = find_pattern(*PATTERNS[patterns[member]], self._budget, asking, own_keys, softcap)
                    blocks[sequence, member, : len(chosen), : chosen.shape[1]] = chosen
                    if count := len(columns):
                        indices[sequence, member, :count] = columns
                        gathered[0][sequence, member, :count] = own_keys[on_device(columns, keys.device)]
                        gathered[1][sequence, member, :count] = _tokens(
                            heads.values, head, values[row, kv_head, span], columns
                        )
        return Sparsity(first, np.zeros_like(stored), blocks=blocks, columns=Columns(indices, *gathered))


def _tokens(side: PageTable, head: int, new: Tensor, indices: Indices) -> Tensor:
    """At these rising indices among a head's stored tokens and its new ones."""
    held = int(side.length[head])
    old, fresh = indices[indices < held], new[on_device(indices[indices >= held] - held, new.device)].float()
    return torch.cat([side.read(np.full_like(old, head), old), fresh]) if len(old) else fresh


def find_pattern(
    kind: str, share: float, budget: int, queries: Tensor, keys: Tensor, softcap: float = 0.0
) -> tuple[Mask, Indices]:
    """The blocks of each tile, and the rising columns, for the scaled queries of the last keys of one head."""
    length, held = len(keys), len(keys) - len(queries)
    tiles = np.arange(held // SPARSE_TILE, -(-length // SPARSE_TILE))
    # How many blocks lie between a block and its tile's first query. From 0 down, it is the tile's own.
    distance = tiles[:, None] * _BLOCKS_IN_TILE - np.arange((tiles[-1] + 1) * _BLOCKS_IN_TILE)
    columns, blocks = int(share * budget), (budget - int(share * budget)) // SPARSE_BLOCK
    if kind == "a-shape":
        return (distance <= blocks) | (np.arange(distance.shape[1]) * SPARSE_BLOCK < columns), np.arange(0)
    if kind == "block-sparse":
        return _best_tiles(queries, keys, tiles, budget // SPARSE_TILE).repeat(_BLOCKS_IN_TILE, axis=1), np.arange(0)
    by_column, by_offset = _last_attention(queries[-_LAST_QUERIES:], keys, softcap)
    by_column[:_FORCED_COLUMNS] = math.inf
    # A tile's queries reach the block at distance n by the offsets from 16n - 15 to 16n + 63.
    reached = functional.pad(by_offset, (SPARSE_BLOCK - 1, 2 * SPARSE_TILE))[None]
    merits = functional.max_pool1d(reached, SPARSE_TILE + SPARSE_BLOCK - 1, SPARSE_BLOCK)[0]
    merits[0], merits[1 : 1 + min(blocks, _BLOCKS_IN_TILE)] = -1, math.inf
    is_chosen = np.zeros(len(merits), bool)
    is_chosen[_best(merits, blocks)] = True
    return is_chosen[distance.clip(0, len(merits) - 1)], np.sort(_best(by_column, columns))


def _best(merits: Tensor, count: int) -> Indices:
    best: Indices = merits.topk(min(count, merits.shape[-1])).indices.cpu().numpy()
    return best


def _last_attention(queries: Tensor, keys: Tensor, softcap: float) -> Sequence[Tensor]:
    """The weights of these last queries, added up by key and by offset."""
    count, length = len(queries), len(keys)
    scores = queries @ keys.T
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    scores[:, -count:] += scores.new_full((count, count), -math.inf).triu(1)
    weights = scores.softmax(1)
    # With rows one longer than the stride, each begins one key later, and a column has one offset.
    padded = functional.pad(weights, (count - 1, 0))
    return weights.sum(0), padded.as_strided((count, length), (padded.shape[1] + 1, 1)).sum(0).flip(0)


def _best_tiles(queries: Tensor, keys: Tensor, tiles: Indices, count: int) -> Mask:
    """By the products of mean queries and mean keys. The first, with the attention sinks, is always among them."""
    held = len(keys) - len(queries)
    sides = functional.pad(queries, (0, 0, held % SPARSE_TILE, 0)), keys
    means = [functional.avg_pool1d(own.T[None], SPARSE_TILE, ceil_mode=True)[0].T for own in sides]
    scores = means[0] @ means[1].T
    scores[:, 0] = math.inf
    scores.masked_fill_(on_device(np.arange(scores.shape[1]) >= tiles[:, None], scores.device), -math.inf)
    chosen = np.zeros(scores.shape, bool)
    np.put_along_axis(chosen, _best(scores, count), True, axis=1)
    return chosen
