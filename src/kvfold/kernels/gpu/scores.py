"""The attention scores that eviction ranks keys by, reduced over the queries without holding the weights."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvfold.kernels.backend import Reduction
from kvfold.kernels.gpu.launching import FEW_QUERIES, launch, side_of
from kvfold.kernels.gpu.reading import converted, gather
from kvfold.kernels.gpu.shapes import Block
from kvfold.kernels.gpu.softmax import NEVER, capped, load_rows, product, scores_of
from kvfold.kernels.reference import REFERENCE
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.metadata import Queries
from kvfold.paging.spans import PageSpans
from kvfold.utils.devices import copies

_KEY_SPANS, _LATENT_SPANS, _BEFORE, _LENGTH, _HEAD = map(tl.constexpr, (0, 16, 32, 33, 34))
"""A head's row: its spans, how many of its keys lie in earlier tables, and how many in this one."""


@triton.jit(do_not_specialize=["tokens", "longest"])
def score_keys(
    vectors: Block,
    sums: Block,
    visible: Block,
    heads: Block,
    key_table: Block,
    latent_table: Block,
    output: Block,
    tokens: Block,
    longest: Block,
    keys: tl.constexpr,
    latents: tl.constexpr,
    group: tl.constexpr,
    softcap: tl.constexpr,
    reduction: tl.constexpr,
    dtype: tl.constexpr,
    queries: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program reduces the weights of one tile of keys of one head."""
    tiles = tl.cdiv(longest, tile)
    head_id = (tl.program_id(0) // tiles).to(tl.int64)
    head, low = heads + head_id * _HEAD, tl.program_id(0) % tiles * tile
    if low >= tl.load(head + _LENGTH):
        return
    indices, before = low + tl.arange(0, tile), tl.load(head + _BEFORE)
    is_stored = indices < tl.load(head + _LENGTH)
    key_rows = converted(gather(key_table, head + _KEY_SPANS, indices, is_stored, None, keys, 3), dtype)
    width: tl.constexpr = keys.width if latents is None else keys.width + latents.width
    if latents is not None:
        latent_rows = converted(gather(latent_table, head + _LATENT_SPANS, indices, is_stored, None, latents, 3), dtype)
    indices += before
    total = tl.zeros((tile,), tl.float32)
    for first in tl.range(0, tokens * group, queries, num_stages=1):
        rows = first + tl.arange(0, queries)
        is_real, bounds = rows < tokens * group, visible + 2 * (head_id * tokens + rows // group)
        begins, ends = tl.load(bounds, is_real, 0), tl.load(bounds + 1, is_real, 0)
        if tl.max(ends) > before + low:
            places = head_id * tokens * group + rows
            query_rows = vectors + places[:, None] * width
            scores = scores_of(load_rows(query_rows, is_real, tl.arange(0, keys.padded), keys.width, dtype), key_rows.T)
            if latents is not None:
                rest = load_rows(query_rows + keys.width, is_real, tl.arange(0, latents.padded), latents.width, dtype)
                scores = product(rest, latent_rows.T, scores)
            log_sum_exp = tl.load(sums + places, is_real, 0.0)
            gaps = capped(scores, softcap) - tl.where(log_sum_exp == NEVER, 0.0, log_sum_exp)[:, None]
            weights = (gaps > 0).to(tl.float32) if reduction == "votes" else tl.exp(tl.minimum(gaps, 0.0))
            weights = tl.where((indices >= begins[:, None]) & (indices < ends[:, None]), weights, 0.0)
            total = tl.maximum(total, tl.max(weights, 0)) if reduction == "max" else total + tl.sum(weights, 0)
    tl.store(output + head_id * longest + indices, total, is_stored)


def attention_scores(
    keys: PageSpans,
    queries: Queries,
    visible: Indices,
    softcap: float,
    reduction: Reduction,
    latents: PageSpans | None = None,
) -> Tensor:
    parts = keys.parts or (keys,)
    if parts[0].mirror and parts[0].mirror.has_files:  # which only the host can read
        return REFERENCE.attention_scores(keys, queries, visible, softcap, reduction, latents)
    device, (count, tokens, group, _) = keys.pool.device, queries.vectors.shape
    if keys.pool.offload_segments:
        copies.wait_for(device, copies.copies_so_far(device))
    output = queries.vectors.new_zeros(count, int(keys.lengths.max()))
    asked = (
        queries.vectors.contiguous(),
        queries.log_sum_exp.contiguous(),
        on_device(np.ascontiguousarray(visible, np.int32), device),
    )
    before = np.zeros(count, np.int32)
    for part, latent in zip(parts, (latents.parts or (latents,)) if latents else parts, strict=True):
        assert part.mirror is not None
        assert latent.mirror is not None
        spans = (table.spans.reshape(count, -1) for table in (part, latent))
        heads = on_device(np.column_stack([*spans, before, part.lengths]).astype(np.int32), device)
        before = before + part.lengths
        key_side, latent_side = side_of(part.mirror), side_of(latent.mirror)
        # Queries come scaled, and in float16 they lose less than bfloat16's own rounding.
        dtype = tl.float32 if key_side.dtype == tl.float32 else tl.float16
        tile = 32 if max(key_side.padded, latent_side.padded) <= 128 else 16
        rows = FEW_QUERIES if tokens * group <= FEW_QUERIES or tile == 16 or dtype == tl.float32 else 64
        tables = part.mirror.addresses, latent.mirror.addresses
        constants = key_side, latent_side if latents else None, group, softcap, reduction, dtype, rows, tile
        if part.lengths.any() and tokens:
            arguments = *asked, heads, *tables, output, tokens, output.shape[1], *constants
            launch(score_keys, device, (count * -(-output.shape[1] // tile),), *arguments, warps=4, stages=1)
    return output
