"""Layers that store their attention's input, and recompute keys and values from it in each forward pass.

To the rest of the cache, such a layer has one KV head, whose "keys" and "values" are the two halves of that input.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvfold.kernels.backend import Attend
from kvfold.kernels.reference import REFERENCE
from kvfold.models.inputs import Projection
from kvfold.models.probe import LayerShape
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import PAGE_TOKENS, Layout, Layouts, PageFormat
from kvfold.paging.metadata import AttentionMetadata
from kvfold.paging.spans import PageSpans


def input_layouts(projection: Projection, dtype: str) -> Layouts:
    """Return the layouts of the two halves of a stored input."""
    half = Layout(PageFormat.plain(dtype, PAGE_TOKENS, -(-projection.width // 2)))
    return half, half


def as_halves(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Split inputs [rows, tokens, hidden] into two halves, each shaped like one KV head's keys."""
    first, second = pad(inputs, (0, inputs.shape[-1] % 2)).unsqueeze(1).chunk(2, dim=-1)
    return first, second


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rebuilt(PageSpans):
    """Page spans whose tokens are recomputed from the stored inputs when they are read."""

    rebuild: Callable[[Indices, Indices], Tensor]

    def read(self, heads: Indices, indices: Indices) -> Tensor:
        return self.rebuild(heads, indices)


def attend_to_inputs(metadata: AttentionMetadata, shape: LayerShape, projections: list[Projection]) -> Attend:
    """Return an `Attend` that recomputes keys and values from the stored inputs.

    It relies on the reference backend asking for a tile of one layer's keys, and then for the same tile of its values.
    """
    recomputed: list[Tensor] = []

    def rebuild_keys(heads: Indices, indices: Indices) -> Tensor:
        stored_heads, kv_heads = np.divmod(heads, shape.kv_heads)
        tokens, token_indices = np.unique(indices, return_inverse=True)
        inputs = torch.cat(
            [side.read(np.full_like(tokens, stored_heads[0]), tokens) for side in (metadata.keys, metadata.values)], 1
        )
        rebuilt = projections[stored_heads[0] % metadata.layers].rebuild(inputs)
        recomputed[:] = [
            pad(
                side[on_device(kv_heads, side.device), on_device(token_indices, side.device)].float(),
                (0, head_dim - side.shape[-1]),
            )
            for side, head_dim in zip(rebuilt, shape.head.padded_widths, strict=True)
        ]
        return recomputed.pop(0)

    spans = np.repeat(metadata.keys.spans, shape.kv_heads, axis=0)
    key_tables, value_tables = (
        _Rebuilt(metadata.keys.pool, metadata.keys.pages, spans, head_dim, rebuild=rebuild)
        for head_dim, rebuild in zip(shape.head.padded_widths, (rebuild_keys, lambda *_: recomputed.pop()), strict=True)
    )
    visible = None if metadata.first_visible is None else np.repeat(metadata.first_visible, shape.kv_heads, axis=0)
    return REFERENCE.prepare(
        AttentionMetadata(
            key_tables, value_tables, metadata.sequences, metadata.layers, shape.kv_heads, metadata.window, visible
        )
    )
