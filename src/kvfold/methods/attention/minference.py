"""MInference: each head prefills in the sparse pattern that calibration found best for it. Decode reads everything."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from kvfold.methods.attention.base import AttentionMethod, AttentionStep
from kvfold.methods.base import Paper
from kvfold.methods.lazy import backend, functional, indexing, np, torch
from kvfold.methods.quant.plain import Exact
from kvfold.paging.layout import MAX_TOKENS, SPARSE_BLOCK, SPARSE_TILE
from kvfold.utils.errors import DamagedError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.kernels.backend import SparseAttend, Sparsity
    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import ModelContext
    from kvfold.paging.indexing import Indices, Mask
    from kvfold.paging.page_table import PageTable

PATTERNS = (("a-shape", 1 / 8), *(("vertical-slash", share) for share in (1 / 8, 1 / 2, 3 / 4)), ("block-sparse", 0))
"""Each with the share of the budget that goes to columns. A calibration stores indices into this."""

HeadPatterns = dict[int, list[int]]
"""By layer, an index into `PATTERNS` for each query head."""

_LAST_QUERIES = 64
_FORCED_COLUMNS = 4
_BLOCKS_IN_TILE = SPARSE_TILE // SPARSE_BLOCK
_NO_COLUMN = 2**31 - 1

_PASSAGES = 3
_BUDGET_SHARE = 8  # of a passage, as the default budget is of a long prompt
_LEAST_BUDGET = 32


@dataclass(frozen=True, kw_only=True)
class MInference(AttentionMethod[HeadPatterns]):
    name = "minference"
    papers = (
        Paper(
            "MInference",
            "2407.02490",
            "Jiang et al.",
            "MInference 1.0: Accelerating Pre-filling for Long-Context LLMs via Dynamic Sparse Attention",
        ),
    )
    calibrated_as = "minference"
    calibration_cost = 40
    supports_selection = True
    mla_conflict = "finds its patterns from ordinary keys"

    budget: int = 1024
    """The keys that a query reads, in any pattern, beside those of its tile of 64."""

    def check(self) -> None:
        self.require("budget", 128 <= self.budget <= MAX_TOKENS, f"from 128 to {MAX_TOKENS}")

    def bind(self, model: ModelContext) -> tuple[list[int], HeadPatterns]:
        patterns = {}
        for layer in model.full_layers:
            shape = model.spec.layers[layer]
            patterns[layer] = model.fitted(self, layer, "patterns", shape.kv_heads * shape.group).long().tolist()
        if not all(0 <= pattern < len(PATTERNS) for heads in patterns.values() for pattern in heads):
            raise DamagedError("The calibration is damaged: it names a pattern that minference does not have.")
        return model.full_layers, patterns

    def wrap(self, attend: SparseAttend, step: AttentionStep[HeadPatterns]) -> SparseAttend:
        return attend if step.prompt_lengths is None else _within_budget(attend, step, self.budget)

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Choose for each head the pattern whose output is nearest to that of dense attention."""
        from kvfold.kernels.choice import backend_for, choose_backend
        from kvfold.paging.group_cache import GroupCache
        from kvfold.paging.pool import Pool

        length = context.passages.shape[1]
        sequences, budget = np.array([[0, 0, length]]), max(length // _BUDGET_SHARE, _LEAST_BUDGET)
        errors: dict[int, list[Tensor]] = defaultdict(list)
        for passage in context.counted(context.some_passages(_PASSAGES)):
            for call, qkv in context.trace(passage):
                shape = context.spec.layers[call.layer]
                layouts = Exact().layouts(shape.head)
                empty = GroupCache(Pool(shape.device), layouts, sequences=1, layers=1, kv_heads=shape.kv_heads)
                kernel = backend_for(choose_backend(shape.device), layouts, context.recipe, is_sparse=True)
                attend = cast("SparseAttend", kernel.prepare(empty.plan(sequences)))
                options: dict[str, Any] = {"scale": call.scale, "softcap": call.softcap}
                options["sink_logits"] = call.sink_logits
                dense, by_pattern = attend(0, *qkv, **options)[0], []
                for pattern in range(len(PATTERNS)):
                    step = AttentionStep({0: [pattern] * dense.shape[2]}, empty, [0], sequences, sequences[:, 2])
                    sparse = _within_budget(attend, step, budget)(0, *qkv, **options)[0]
                    by_pattern.append((sparse - dense).square().sum((0, 1, 3)))
                errors[call.layer].append(torch.stack(by_pattern))
        return {layer: {"patterns": torch.stack(passages).sum(0).argmin(0)} for layer, passages in errors.items()}


def _pays(stored: Indices, counts: Indices, budget: int) -> bool:
    """A short pass has too few queries to choose by, and a short text has nothing to skip."""
    return bool(((counts >= _LAST_QUERIES) & (stored + counts > budget + SPARSE_TILE)).any())


def _within_budget(attend: SparseAttend, step: AttentionStep[HeadPatterns], budget: int) -> SparseAttend:
    if not _pays(step.by_head(step.group_cache.stored).max((1, 2)), step.sequences[:, 2], budget):
        return attend

    def attend_sparsely(
        layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(queries.device.type, enabled=False):
            scale, softcap = options["scale"], options.get("softcap", 0.0)
            sparsity = _find_sparsity(step, layer, budget, queries, keys, values, scale, softcap)
        return attend(layer, queries, keys, values, sparsity=sparsity, **options)

    return attend_sparsely


def _find_sparsity(
    step: AttentionStep[HeadPatterns],
    layer: int,
    budget: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    softcap: float,
) -> Sparsity:
    """Return the blocks and the columns that each query head's pattern has for this pass's queries."""
    group_cache, patterns = step.group_cache, step.state[step.layers[layer]]
    heads, group = group_cache.head_ids(layer), queries.shape[1] // group_cache.kv_heads
    stored, size = group_cache.stored[heads], (len(heads), queries.shape[1])
    new_indices = stored[..., None] + step.offsets
    first = new_indices - new_indices % SPARSE_TILE
    tiles, longest = len(step.offsets) // SPARSE_TILE + 2, int(new_indices.max()) + 1
    blocks = np.zeros((*size, tiles, -(-longest // SPARSE_TILE) * _BLOCKS_IN_TILE), bool)
    most_columns = min(max(int(PATTERNS[pattern][1] * budget) for pattern in patterns), longest)
    column_indices = np.full((*size, most_columns), _NO_COLUMN, np.int32)
    column_keys, column_values = (
        side.new_zeros(*size, most_columns, side.shape[-1], dtype=torch.float32) for side in (keys, values)
    )
    for sequence, row, span in step.spans():
        for kv_head, head in enumerate(heads[sequence].tolist()):
            held, count = int(stored[sequence, kv_head]), span.stop - span.start
            if not _pays(np.array(held), np.array(count), budget):
                first[sequence, kv_head] = 0
                continue
            head_keys = _read_tokens(group_cache.keys, head, keys[row, kv_head, span], np.arange(held + count))
            for query_head in range(kv_head * group, (kv_head + 1) * group):
                scaled = queries[row, query_head, span].float() * scale
                chosen, columns = find_pattern(*PATTERNS[patterns[query_head]], budget, scaled, head_keys, softcap)
                blocks[sequence, query_head, : len(chosen), : chosen.shape[1]] = chosen
                if len(columns):
                    target = sequence, query_head, slice(len(columns))
                    column_indices[target] = columns
                    column_keys[target] = head_keys[indexing.on_device(columns, keys.device)]
                    column_values[target] = _read_tokens(group_cache.values, head, values[row, kv_head, span], columns)
    gathered = backend.Columns(column_indices, column_keys, column_values)
    return backend.Sparsity(first, np.zeros_like(stored), blocks=blocks, columns=gathered)


def _read_tokens(page_table: PageTable, head: int, new: Tensor, indices: Indices) -> Tensor:
    """Return the vectors at these rising indices among a head's stored tokens and its new ones."""
    held = int(page_table.length[head])
    old, fresh = indices[indices < held], new[indexing.on_device(indices[indices >= held] - held, new.device)].float()
    return torch.cat([page_table.read(np.full_like(old, head), old), fresh]) if len(old) else fresh


def find_pattern(
    kind: str, share: float, budget: int, queries: Tensor, keys: Tensor, softcap: float = 0.0
) -> tuple[Mask, Indices]:
    """Return the blocks of each tile, and the rising columns, for the scaled queries of one head's last keys."""
    length, held = len(keys), len(keys) - len(queries)
    tiles = np.arange(held // SPARSE_TILE, -(-length // SPARSE_TILE))
    # How many blocks lie between a block and its tile's first query. From 0 down, the block is within the tile.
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
    is_chosen[_top_indices(merits, blocks)] = True
    return is_chosen[distance.clip(0, len(merits) - 1)], np.sort(_top_indices(by_column, columns))


def _top_indices(merits: Tensor, count: int) -> Indices:
    best: Indices = merits.topk(min(count, merits.shape[-1])).indices.cpu().numpy()
    return best


def _last_attention(queries: Tensor, keys: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    """Return the attention weights of these last queries, added up by key and by offset."""
    count, length = len(queries), len(keys)
    scores = queries @ keys.T
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    scores[:, -count:] += scores.new_full((count, count), -math.inf).triu(1)
    weights = scores.softmax(1)
    # With rows one longer than the stride, each begins one key later, and a column has one offset.
    padded = functional.pad(weights, (count - 1, 0))
    return weights.sum(0), padded.as_strided((count, length), (padded.shape[1] + 1, 1)).sum(0).flip(0)


def _best_tiles(queries: Tensor, keys: Tensor, tiles: Indices, count: int) -> Mask:
    """Choose by the products of mean queries and mean keys. The first tile, with the sinks, is always chosen."""
    held = len(keys) - len(queries)
    mean_queries, mean_keys = (
        functional.avg_pool1d(vectors.T[None], SPARSE_TILE, ceil_mode=True)[0].T
        for vectors in (functional.pad(queries, (0, 0, held % SPARSE_TILE, 0)), keys)
    )
    scores = mean_queries @ mean_keys.T
    scores[:, 0] = math.inf
    scores.masked_fill_(indexing.on_device(np.arange(scores.shape[1]) >= tiles[:, None], scores.device), -math.inf)
    chosen = np.zeros(scores.shape, bool)
    np.put_along_axis(chosen, _top_indices(scores, count), True, axis=1)
    return chosen
