"""The coders of a format for a model's layers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.methods.calibration.fitters import palu_group
from kvfold.methods.quant import Gear, KVQuant, MiniCache, Mixed, Palu, ZipCache
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.quant.coders import kvquant, mixed
from kvfold.methods.quant.coders.base import Coder
from kvfold.methods.quant.coders.gear import GearCoder
from kvfold.methods.quant.coders.minicache import MiniCoder
from kvfold.methods.quant.coders.palu import PaluCoder
from kvfold.methods.quant.coders.zipcache import ZipCoder
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.utils.errors import RecipeError

_RANK_STEP = 32

Shapes = dict[int, LayerShape]
Fitted = Callable[..., Tensor]
"""From a layer, a name and a shape, that tensor of the format's calibration."""


@dataclass(frozen=True)
class Coders:
    """For one layer, or for two that are merged."""

    layers: tuple[int, ...]
    keys: Coder
    values: Coder
    spans_heads: bool = False
    """Whether one row holds all KV heads. Otherwise each has its own, with the same coders."""


def choose_coders(part: CodedFormat, shapes: Shapes, rotaries: dict[int, Rotary], fitted: Fitted) -> Iterator[Coders]:
    """`shapes` are the layers with full attention."""
    if isinstance(part, MiniCache):
        yield from _minicache(part, shapes)
    elif isinstance(part, Palu):
        yield from _palu(part, shapes, rotaries, fitted)
    elif isinstance(part, Mixed):
        yield from _mixed(part, shapes, rotaries, fitted)
    for layer, shape in shapes.items():
        heads, (key_width, value_width) = shape.kv_heads, shape.head.padded_widths
        if isinstance(part, ZipCache):
            yield Coders(
                (layer,), ZipCoder(part, key_width, are_keys=True), ZipCoder(part, value_width, are_keys=False)
            )
        elif isinstance(part, Gear):
            keys = GearCoder(part, heads, key_width, are_keys=True)
            yield Coders((layer,), keys, GearCoder(part, heads, value_width, are_keys=False), spans_heads=True)
        elif isinstance(part, KVQuant):
            levels = [fitted(layer, f"{side}_levels{part.bits}", 2**part.bits) for side in ("key", "value")]
            ranged = kvquant.Keys(
                part, heads, key_width, rotaries[layer], fitted(layer, "ranges", 2, heads, key_width), levels[0]
            )
            yield Coders((layer,), ranged, kvquant.Values(part, heads, value_width, levels[1]), spans_heads=True)


def _minicache(part: MiniCache, shapes: Shapes) -> list[Coders]:
    upper = list(shapes)[int(len(shapes) * part.start) :]
    pairs = [pair for pair in zip(upper[::2], upper[1::2], strict=False) if shapes[pair[0]] == shapes[pair[1]]]
    if not pairs:
        raise RecipeError(
            f"minicache finds no two like layers with full attention among the last {len(upper)}."
            + " Lower start." * bool(part.start)
        )
    widths = [shapes[pair[0]].head.padded_widths for pair in pairs]
    return [
        Coders(pair, MiniCoder(part, own[0], are_keys=True), MiniCoder(part, own[1], are_keys=False))
        for pair, own in zip(pairs, widths, strict=True)
    ]


def share_ranks(importances: Tensor, full: Tensor, share: float) -> Tensor:
    """In proportion to the importances. What exceeds a full rank goes to the others."""
    weights, is_full = importances.double() + 1e-300, torch.zeros_like(full, dtype=torch.bool)
    while not is_full.all():
        ranks = torch.where(
            is_full, full, weights * (share * full.sum() - full[is_full].sum()) / weights[~is_full].sum()
        )
        if not (ranks > full).any():
            return ranks
        is_full |= ranks > full
    return full.double()


def _palu(part: Palu, shapes: Shapes, rotaries: dict[int, Rotary], fitted: Fitted) -> Iterator[Coders]:
    full = torch.tensor([[shape.kv_heads * width for width in shape.head.padded_widths] for shape in shapes.values()])
    ranks = share_ranks(torch.stack([fitted(layer, "importance", 2).cpu() for layer in shapes]), full, part.rank)
    for (layer, shape), totals in zip(shapes.items(), ranks.tolist(), strict=True):
        group, coders = palu_group(part, shape), []
        count = shape.kv_heads // group
        for side, width, total in zip(("key", "value"), shape.head.padded_widths, totals, strict=True):
            size = group * width
            rank = (
                size
                if math.isclose(total, count * size)
                else min(max(round(total / count / _RANK_STEP), 1) * _RANK_STEP, size)
            )
            tensors = (
                fitted(layer, f"{side}_vectors", count, size, size),
                fitted(layer, f"{side}_singular", count, size),
                fitted(layer, f"{side}_bias", shape.kv_heads, width),
            )
            coders.append(PaluCoder(part.bits, rank, rotaries[layer] if side == "key" else None, *tensors))
        yield Coders((layer,), coders[0], coders[1], spans_heads=True)


def _mixed(part: Mixed, shapes: Shapes, rotaries: dict[int, Rotary], fitted: Fitted) -> Iterator[Coders]:
    rows = [
        fitted(layer, side, 3, shape.kv_heads, width)
        for layer, shape in shapes.items()
        for side, width in zip(("keys", "values"), shape.head.padded_widths, strict=True)
    ]
    step = mixed.row_step(min(row[0].numel() for row in rows))
    widths = mixed.share_bits([row[2].cpu() for row in rows], part.bits, step)
    for index, layer in enumerate(shapes):
        keys, values = (
            mixed.MixedCoder(widths[place], rows[place][0], rows[place][1], rows[place][2], rotary)
            for place, rotary in ((2 * index, rotaries[layer]), (2 * index + 1, None))
        )
        yield Coders((layer,), keys, values, spans_heads=True)
