"""KVQuant: keys from before the rotary embedding, codes from a table weighted by Fisher information, and outliers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.calibration.fitting import Sums
from kvfold.methods.lazy import functional, torch
from kvfold.methods.quant.coded import TINY, Codec, CodedFormat, LayerCodecs, Outliers, as_stored, nearest

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape
    from kvfold.models.rotary import Rotary
    from kvfold.paging.programs import Book, Instruction

_BITS = 2, 3, 4
_BINS = 512


@dataclass(frozen=True, kw_only=True)
class KVQuant(CodedFormat):
    name = "kvquant"
    papers = (
        Paper(
            "KVQuant",
            "2401.18079",
            "Hooper et al.",
            "KVQuant: Towards 10 Million Context Length LLM Inference with KV Cache Quantization",
        ),
    )
    calibration_cost = 400

    bits: int = 3
    outliers: float = 0.01
    sinks: int = 1

    def check(self) -> None:
        self.require("bits", self.bits in _BITS, "2, 3 or 4")
        self.require("outliers", 0 <= self.outliers <= 0.1, "a share from 0 to 0.1")

    def codecs(self, model: ModelContext, shapes: dict[int, LayerShape]) -> Iterator[LayerCodecs]:
        for layer, shape in shapes.items():
            kv_heads, (key_dim, value_dim) = shape.kv_heads, shape.head.padded_widths
            key_levels, value_levels = (
                model.fitted(self, layer, f"{side}_levels{self.bits}", 2**self.bits) for side in ("key", "value")
            )
            ranges = model.fitted(self, layer, "ranges", 2, kv_heads, key_dim)
            keys = KeyCodec(self, kv_heads, key_dim, model.rotaries[layer], ranges, key_levels)
            yield LayerCodecs((layer,), keys, ValueCodec(self, kv_heads, value_dim, value_levels), spans_heads=True)

    def token_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> float:
        channels = kv_heads * head_dim
        extra = self.outliers * channels if are_keys else 2 * self.value_outliers(channels) + 1
        return channels * self.bits / 8 + 4 * extra

    def value_outliers(self, channels: int) -> int:
        """Return how many of a token's numbers lie at or beyond its quantile, at each end."""
        return math.floor(self.outliers / 2 * (channels - 1)) + 1 if self.outliers else 0

    def value_ranges(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For [..., channels of all heads, tokens], return the outliers' mask, and the middle and reach of the rest."""
        count = self.value_outliers(values.shape[-2])
        (highest, above), (lowest, below) = (values.topk(count + 1, dim=-2, largest=end) for end in (True, False))
        extremes = torch.cat([above[..., :count, :], below[..., :count, :]], dim=-2)
        high, low = highest[..., count:, :], lowest[..., count:, :]
        is_outlier = torch.zeros_like(values).scatter_(-2, extremes, 1)
        return is_outlier, as_stored((high + low) / 2), as_stored((high - low) / 2)

    @property
    def calibrated_as(self) -> str:
        return f"kvquant(outliers={self.outliers})"

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Find each key channel's range, and then the levels from histograms of the numbers within their ranges."""
        ranges, sums = self._key_ranges(context), {layer: Sums() for layer in context.full_layers}
        for sample in context.samples(sums, "next_token", begin=0.25):
            # The first token is a sink, and stays exact.
            keys, key_gradients = (
                context.unrotate(sample.layer, tensor)[:, 1:] for tensor in (sample.keys, sample.key_gradients)
            )
            low, high = ranges[sample.layer].unsqueeze(2)
            scaled = (2 * keys - high - low) / (high - low).clamp(min=TINY)
            _add_histogram(sums[sample.layer], "key", scaled, key_gradients.square() * (scaled.abs() <= 1))
            values, gradients = (tensor[:, 1:].mT.flatten(0, 1) for tensor in (sample.values, sample.value_gradients))
            is_outlier, middle, reach = self.value_ranges(values)
            scaled = (values - middle) / reach.clamp(min=TINY)
            _add_histogram(sums[sample.layer], "value", scaled, gradients.square() * (1 - is_outlier))
        fit = {layer: {"ranges": ranges[layer]} for layer in sums}
        for layer, bins in sums.items():
            fit[layer] |= {
                f"{side}_levels{bits}": weighted_levels(bins[f"{side}_weights"], bins[f"{side}_moments"], 2**bits)
                for side in ("key", "value")
                for bits in _BITS
            }
        return fit

    def _key_ranges(self, context: CalibrationContext) -> dict[int, Tensor]:
        """Return each layer's [2, KV heads, head_dim]: the lower and the upper quantile of each channel."""
        count = math.floor(self.outliers / 2 * context.tokens) + 1
        tails: dict[tuple[int, int], Tensor] = {}
        for sample in context.samples(context.full_layers, end=0.25):
            keys = context.unrotate(sample.layer, sample.keys)[:, 1:]
            for sign in (-1, 1):
                joined = torch.cat([sign * keys, tails.get((sample.layer, sign), keys[:, :0])], dim=1)
                tails[sample.layer, sign] = joined.topk(min(count, joined.shape[1]), dim=1).values
        return {
            layer: torch.stack([sign * tails[layer, sign][:, -1] for sign in (-1, 1)]) for layer in context.full_layers
        }


def _add_histogram(sums: Sums, side: str, scaled: Tensor, weights: Tensor) -> None:
    scaled, weights = scaled.flatten().clamp(-1, 1).double(), weights.flatten().double()
    bins = ((scaled + 1) * (_BINS / 2)).long().clamp(max=_BINS - 1)
    sums.add(
        **{f"{side}_weights": bins.bincount(weights, _BINS), f"{side}_moments": bins.bincount(weights * scaled, _BINS)}
    )


def weighted_levels(weights: Tensor, moments: Tensor, count: int) -> Tensor:
    """Return the centres of k-means on a line, from each bin's weight and its weight times its mean.

    On a line the clusters are runs of bins, so dynamic programming finds the best ones, and cannot get stuck.
    """
    floored = weights + 1e-12 * weights.mean() + 1e-300
    totals, sums = (functional.pad(bins.cumsum(0), (1, 0)) for bins in (floored, moments))
    # What a run of bins [i, j) takes off the error when its mean stands for it.
    spans = totals - totals.unsqueeze(1)
    gains = torch.where(spans > 0, (sums - sums.unsqueeze(1)).square() / spans, -math.inf)
    best, beginnings = gains[0], []
    for _ in range(count - 1):
        best, beginning = (best.unsqueeze(1) + gains).max(0)
        beginnings.append(beginning)
    edges = [len(weights)]
    for beginning in reversed(beginnings):
        edges.insert(0, int(beginning[edges[0]]))
    return (sums[[0, *edges]].diff() / totals[[0, *edges]].diff()).sort().values


class KeyCodec(Codec):
    """Each channel has a calibrated range, and what lies beyond it is an outlier."""

    def __init__(
        self, method: KVQuant, kv_heads: int, head_dim: int, rotary: Rotary, ranges: Tensor, levels: Tensor
    ) -> None:
        super().__init__(head_dim, kv_heads, rotary)
        low, high = ranges.unsqueeze(-1)
        self._bits, self._levels, self._middle, self._reach = method.bits, levels, (high + low) / 2, (high - low) / 2
        self.add_codes(kv_heads * head_dim * method.bits)
        self._outliers = Outliers(self, math.ceil(method.outliers * kv_heads * head_dim * self.tokens))

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        offsets = block - self._middle
        _, outliers = self._outliers.choose(block, offsets.abs() - self._reach)
        codes = nearest(offsets / self._reach.clamp(min=TINY), self._levels)
        return {"codes": self.pack(codes, self._bits), **outliers}

    def steps(self, part: int, book: Book) -> list[Instruction]:
        ranges = {"scale": book.add(self._reach[part]), "zero": book.add(self._middle[part])}
        return [self.unpack(part, self._bits, table=book.levels(self._levels), **ranges), *self._outliers.steps(part)]


class ValueCodec(Codec):
    """Each token has one range, over all heads."""

    def __init__(self, method: KVQuant, kv_heads: int, head_dim: int, levels: Tensor) -> None:
        super().__init__(head_dim, kv_heads)
        self._method, self._levels = method, levels
        self.add_codes(kv_heads * head_dim * method.bits)
        self.page.add("middle", self.tokens)
        self.page.add("reach", self.tokens)
        self._outliers = Outliers(self, 2 * method.value_outliers(kv_heads * head_dim) * self.tokens)

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        is_outlier, middle, reach = self._method.value_ranges(values := block.flatten(1, 2))
        _, outliers = self._outliers.choose(block, is_outlier)
        codes = nearest((values - middle) / reach.clamp(min=TINY), self._levels)
        return {"codes": self.pack(codes, self._method.bits), "middle": middle, "reach": reach, **outliers}

    def steps(self, part: int, book: Book) -> list[Instruction]:
        return [
            self.unpack(part, self._method.bits, table=book.levels(self._levels)),
            self.scale_tokens(scale=self.page["reach"], zero=self.page["middle"]),
            *self._outliers.steps(part),
        ]
