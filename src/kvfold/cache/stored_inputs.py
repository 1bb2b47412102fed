"""Layers that store their attention's input, and make keys and values from it again at each step.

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
    half = Layout(PageFormat.plain(dtype, PAGE_TOKENS, -(-projection.width // 2)))
    return half, half


def as_halves(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, tokens, width] in the shape of keys and values."""
    first, second = pad(inputs, (0, inputs.shape[-1] % 2)).unsqueeze(1).chunk(2, dim=-1)
    return first, second


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Rebuilt(PageSpans):
    rebuild: Callable[[Indices, Indices], Tensor]

    def read(self, heads: Indices, indices: Indices) -> Tensor:
        return self.rebuild(heads, indices)


def attend_to_inputs(plan: AttentionMetadata, shape: LayerShape, projections: list[Projection]) -> Attend:
    """The reference kernel, which asks for a tile of one layer's keys, and then for the same tile of its values."""
    waiting: list[Tensor] = []

    def keys(heads: Indices, indices: Indices) -> Tensor:
        owner, kv_heads = np.divmod(heads, shape.kv_heads)
        tokens, which = np.unique(indices, return_inverse=True)
        inputs = torch.cat([side.read(np.full_like(tokens, owner[0]), tokens) for side in (plan.keys, plan.values)], 1)
        rebuilt = projections[owner[0] % plan.layers].rebuild(inputs)
        waiting[:] = [
            pad(
                side[on_device(kv_heads, side.device), on_device(which, side.device)].float(),
                (0, width - side.shape[-1]),
            )
            for side, width in zip(rebuilt, shape.head.padded_widths, strict=True)
        ]
        return waiting.pop(0)

    spans = np.repeat(plan.keys.spans, shape.kv_heads, axis=0)
    key_tables, value_tables = (
        _Rebuilt(plan.keys.pool, plan.keys.pages, spans, width, rebuild=rebuild)
        for width, rebuild in zip(shape.head.padded_widths, (keys, lambda *_: waiting.pop()), strict=True)
    )
    visible = None if plan.first_visible is None else np.repeat(plan.first_visible, shape.kv_heads, axis=0)
    return REFERENCE.prepare(
        AttentionMetadata(key_tables, value_tables, plan.sequences, plan.layers, shape.kv_heads, plan.window, visible)
    )
