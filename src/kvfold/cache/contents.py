"""All that a cache stores, for every layer and every row of the batch."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.timeline import HIDDEN, LIVE, PADDING, Timeline
from kvfold.errors import InputError
from kvfold.models.probe import LayerShape, ModelSpec
from kvfold.pages.heads import Heads
from kvfold.pages.indexing import Indices, Mask, on_device, ranges
from kvfold.pages.pool import Pool
from kvfold.recipe import Recipe


@dataclass(frozen=True)
class Pending:
    """Tokens that have been attended to, and are not yet in pages."""

    valid: Mask
    """[rows, tokens]"""
    tensors: list[tuple[Tensor, Tensor]]
    """The keys and the values of each group of layers, [rows, layers, KV heads, tokens, width]."""

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.tensors)

    def first(self, count: int) -> Self:
        return type(self)(self.valid[:, :count], [(k[..., :count, :], v[..., :count, :]) for k, v in self.tensors])


class Contents:
    """Layers of one shape form a group, whose heads are planned and changed together."""

    def __init__(self, spec: ModelSpec, recipe: Recipe, rows: int) -> None:
        members: dict[LayerShape, list[int]] = {}
        for layer, shape in spec.layers.items():
            members.setdefault(shape, []).append(layer)
        pools = {shape.device: Pool(shape.device) for shape in members}
        self.shapes = list(members)
        self.members = list(members.values())
        self.places = {
            layer: (group, place) for group, layers in enumerate(self.members) for place, layer in enumerate(layers)
        }
        self.groups = [
            Heads(
                pools[shape.device],
                recipe.format.layouts(shape.head),
                sequences=rows,
                layers=len(layers),
                kv_heads=shape.kv_heads,
                window=shape.window,
            )
            for shape, layers in members.items()
        ]
        self.timeline = Timeline(rows)

    @property
    def nbytes(self) -> int:
        return self.timeline.nbytes + sum(heads.nbytes for heads in self.groups) if self.timeline.length else 0

    def select(self, rows: Indices) -> Self:
        """New contents that share the pages of these rows, which may repeat."""
        other = copy.copy(self)
        other.groups = [heads.select(rows) for heads in self.groups]
        other.timeline = self.timeline.select(rows)
        return other

    def fork(self) -> Self:
        return self.select(np.arange(self.timeline.rows))

    def bytes_after(self, valid: Mask, certain: int) -> int:
        """The size once these tokens are stored. If only the first `certain` may be, it is an upper bound."""
        total = self.timeline.extended(valid).nbytes
        for heads in self.groups:
            counts, least = (_for_heads(heads, part.sum(1)) for part in (valid, valid[:, :certain]))
            total += heads.bytes_after(heads.numbers().ravel(), counts, least)
        return total

    def unpacked_bytes(self, tokens: int) -> int:
        """The size of this many pending tokens."""
        return sum(
            len(heads.stored) * tokens * sum(shape.head.padded_widths) * getattr(torch, shape.head.dtype).itemsize
            for shape, heads in zip(self.shapes, self.groups, strict=True)
        )

    def store(self, group: int, place: int | None, keys: Tensor, values: Tensor, valid: Mask) -> None:
        """Appends [rows, layers, KV heads, tokens, width] to one layer of a group, or to all of them."""
        heads = self.groups[group]
        numbers = heads.numbers(place)
        dtype = getattr(torch, self.shapes[group].head.dtype)
        if valid.all():
            keys, values = keys.flatten(0, -2), values.flatten(0, -2)
        else:
            real = on_device(valid, keys.device)[:, None, None].expand(keys.shape[:-1])
            keys, values = keys[real], values[real]
        heads.append(numbers.ravel(), np.repeat(valid.sum(1), numbers.shape[1]), keys.to(dtype), values.to(dtype))

    def store_pending(self, pending: Pending) -> None:
        if not pending.valid.size:
            return
        for group, (keys, values) in enumerate(pending.tensors):
            self.store(group, None, keys, values, pending.valid)
        self.timeline = self.timeline.extended(pending.valid)

    def crop(self, count: int) -> None:
        """Removes the last `count` columns, or raises and changes nothing."""
        marks = self.timeline.all_marks()
        kept = self.timeline.length - count
        if not self._rewind((marks[:, kept:] != PADDING).sum(1)):
            raise InputError(
                f"Cannot crop {count} tokens: the cache has let go of older ones that it would need again, as sliding "
                "layers do. Take a fork() at the point to return to, or call activate_past_recording() before the pass."
            )
        self.timeline = Timeline.of(marks[:, :kept])

    def _rewind(self, counts: Indices) -> bool:
        possible = all(heads.can_rewind(_for_heads(heads, counts)) for heads in self.groups)
        if possible:
            for heads in self.groups:
                heads.rewind(_for_heads(heads, counts))
        return possible

    def hide(self, hidden: Mask) -> None:
        """Drops the stored tokens at these [rows, columns], such as the filler after a row's reply had ended."""
        marks = self.timeline.all_marks()
        stays = (marks != PADDING) & ~hidden
        all_at_the_end = not (stays & (hidden.cumsum(1) > 0)).any()
        if all_at_the_end and self._rewind(hidden.sum(1)):
            marks[hidden] = PADDING
        else:
            marks[hidden] = HIDDEN
            for row in np.flatnonzero(hidden.any(1)).tolist():
                self._keep_positions(row, marks[row][marks[row] != PADDING] == LIVE)
        self.timeline = Timeline.of(marks)

    def _keep_positions(self, row: int, kept: Mask) -> None:
        for heads in self.groups:
            for place in range(heads.layers):
                numbers = heads.numbers(place)[row]
                owners, indices = ranges(heads.keys.start[numbers], heads.keys.length[numbers])
                stays = kept[heads.positions(numbers[owners], indices)]
                heads.keep(numbers, np.bincount(owners[stays], minlength=len(numbers)), indices[stays])

    def tokens_stored(self) -> float:
        return float(np.concatenate([heads.stored for heads in self.groups]).mean())

    def bytes_16bit(self, counts: Indices) -> int:
        """The size of a plain 16-bit cache whose rows have seen this many tokens."""
        total = 0
        for shape, layers in zip(self.shapes, self.members, strict=True):
            tokens = np.minimum(counts, shape.window - 1) if shape.window else counts
            total += (
                int(tokens.sum()) * len(layers) * shape.kv_heads * 2 * (shape.head.key_width + shape.head.value_width)
            )
        return total


def _for_heads(heads: Heads, per_row: Indices) -> Indices:
    return np.repeat(per_row, heads.layers * heads.kv_heads)
