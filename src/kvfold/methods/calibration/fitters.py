"""What each part learns from one layer's samples."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from kvfold.methods.calibration.passes import Kind, Sample
from kvfold.methods.quant import KVQuant, Palu
from kvfold.methods.quant.coders.base import TINY
from kvfold.methods.quant.coders.kvquant import value_ranges
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.layout import MAX_WIDTH
from kvfold.utils.errors import UnsupportedModelError

SINK_TOKENS = 4
_BINS = 512
_DAMPING = 0.02
_TRUST = 0.8  # a head's sensitivity is a noisy estimate, so the differences between heads are shrunk by this power
_LEAST_VARIANCE = 1e-5  # of a head's largest


class Fitter(ABC):
    kinds: ClassVar[tuple[Kind, ...]] = (Kind.plain,)

    def __init__(self, part: Any, shape: LayerShape, rotary: Rotary, tokens: int) -> None:
        self.part, self.shape, self.rotary, self.tokens = part, shape, rotary, tokens
        self.sums: dict[str, Tensor] = {}

    def add(self, **terms: Tensor) -> None:
        self.sums |= {name: self.sums.get(name, 0) + term.double() for name, term in terms.items()}

    def unrotated(self, keys: Tensor) -> Tensor:
        return self.rotary.unrotate(keys, torch.arange(keys.shape[1]))

    @abstractmethod
    def observe(self, kind: Kind, sample: Sample) -> None: ...

    @abstractmethod
    def finish(self) -> dict[str, Tensor]: ...


def principal(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors, the largest first."""
    values, vectors = torch.linalg.eigh(moments)
    return values.flip(-1).clamp(min=0), vectors.flip(-1)


class SmoothFitter(Fitter):
    def observe(self, kind: Kind, sample: Sample) -> None:
        keys = sample.keys[..., : self.shape.head.key_width]
        low, high = keys.aminmax(dim=1)
        self.sums |= {"low": low.minimum(self.sums.get("low", low)), "high": high.maximum(self.sums.get("high", high))}
        self.add(total=keys.sum(1))

    def finish(self) -> dict[str, Tensor]:
        return {"keys": torch.stack([self.sums["low"], self.sums["total"].float() / self.tokens, self.sums["high"]])}


def weighted_levels(weights: Tensor, moments: Tensor, count: int) -> Tensor:
    """K-means on a line, from each bin's weight and its weight times its mean.

    There its clusters are runs of bins, so dynamic programming finds the best ones, with no iterations to get stuck.
    """
    totals, sums = (
        torch.nn.functional.pad(own.cumsum(0), (1, 0)) for own in (weights + 1e-12 * weights.mean() + 1e-300, moments)
    )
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


class KVQuantFitter(Fitter):
    """The first pass finds each key channel's quantiles, and the second fills histograms."""

    kinds = Kind.plain, Kind.whole
    part: KVQuant

    def observe(self, kind: Kind, sample: Sample) -> None:
        keys = self.unrotated(sample.keys)[:, 1:]
        if kind == Kind.plain:
            beyond = math.floor(self.part.outliers / 2 * self.tokens) + 1
            for name, own in (("low", -keys), ("high", keys)):
                own = torch.cat([own, self.sums.get(name, own[:, :0])], dim=1)
                self.sums[name] = own.topk(min(beyond, own.shape[1]), dim=1).values
            return
        low, high = self._ranges().unsqueeze(2)
        scaled = (2 * keys - high - low) / (high - low).clamp(min=TINY)
        self._count("key", scaled, self.unrotated(sample.key_gradients)[:, 1:].square() * (scaled.abs() <= 1))
        values, slopes = (own[:, 1:].mT.flatten(0, 1) for own in (sample.values, sample.value_gradients))
        is_outlier, middle, reach = value_ranges(values, self.part)
        self._count("value", (values - middle) / reach.clamp(min=TINY), slopes.square() * (1 - is_outlier))

    def _ranges(self) -> Tensor:
        return torch.stack([-self.sums["low"][:, -1], self.sums["high"][:, -1]])

    def _count(self, side: str, scaled: Tensor, weights: Tensor) -> None:
        scaled, weights = scaled.flatten().clamp(-1, 1).double(), weights.flatten().double()
        bins = ((scaled + 1) * (_BINS / 2)).long().clamp(max=_BINS - 1)
        self.add(
            **{
                f"{side}_weights": bins.bincount(weights, _BINS),
                f"{side}_moments": bins.bincount(weights * scaled, _BINS),
            }
        )

    def finish(self) -> dict[str, Tensor]:
        return {"ranges": self._ranges()} | {
            f"{side}_levels{bits}": weighted_levels(self.sums[f"{side}_weights"], self.sums[f"{side}_moments"], 2**bits)
            for side in ("key", "value")
            for bits in (2, 3, 4)
        }


def palu_group(part: Palu, shape: LayerShape) -> int:
    """The most heads, up to those asked for, that divide the layer's."""
    most = min(part.group, MAX_WIDTH // max(shape.head.padded_widths))
    return max(own for own in range(1, most + 1) if shape.kv_heads % own == 0)


class PaluFitter(Fitter):
    """The whitened SVD of a projection has the eigenvectors of its outputs' second moments."""

    kinds = (Kind.whole,)

    def observe(self, kind: Kind, sample: Sample) -> None:
        if sample.inputs is None:
            raise UnsupportedModelError(
                "palu needs the input of each attention module, and this model does not show it."
            )
        sides = (
            ("key", "k_proj", self.unrotated(sample.keys), self.unrotated(sample.key_gradients)),
            ("value", "v_proj", sample.values, sample.value_gradients),
        )
        for side, projection, vectors, slopes in sides:
            bias = torch.zeros_like(vectors[:, 0])
            own = getattr(getattr(sample.module, projection, None), "bias", None)
            if isinstance(own, Tensor) and not hasattr(sample.module, f"{projection[0]}_norm"):
                bias[:, : len(own) // len(bias)] = own.detach().view(len(bias), -1)
            grouped = (vectors - bias.unsqueeze(1)).mT.reshape(
                -1, palu_group(self.part, self.shape) * bias.shape[1], vectors.shape[1]
            )
            self.sums[f"{side}_bias"] = bias
            self.add(
                **{f"{side}_moments": grouped @ grouped.mT, f"{side}_fisher": (slopes.mT @ sample.inputs).square()}
            )

    def finish(self) -> dict[str, Tensor]:
        found = {}
        for side in ("key", "value"):
            values, found[f"{side}_vectors"] = principal(self.sums[f"{side}_moments"] / self.tokens)
            found |= {f"{side}_singular": values.sqrt(), f"{side}_bias": self.sums[f"{side}_bias"]}
        return found | {
            "importance": torch.stack([self.sums[f"{side}_fisher"].sqrt().mean() for side in ("key", "value")])
        }


class MixedFitter(Fitter):
    """An error e in a token costs about e^T G e / 2 nats, where G is the second moment of its gradients.

    Values get the basis in which both G and their own covariance are diagonal. Keys have to stay in theirs, for the
    rotary embedding. A channel's importance is then its variance times its entry of G.

    A token's error grows with its distance from the centre. So values are centred on those whose errors matter most,
    and not on their mean: a long text has further attention sinks, whose tiny values are like the first token's.
    """

    kinds = (Kind.far,)

    def observe(self, kind: Kind, sample: Sample) -> None:
        keys, key_slopes, values, slopes = (
            own[:, SINK_TOKENS:].double()
            for own in (
                self.unrotated(sample.keys),
                self.unrotated(sample.key_gradients),
                sample.values,
                sample.value_gradients,
            )
        )
        self.add(
            count=torch.tensor(keys.shape[1]), key=keys.sum(1), key_square=keys.square().sum(1), value=values.sum(1)
        )
        self.add(key_slope=key_slopes.square().sum(1), value_square=values.mT @ values, value_slope=slopes.mT @ slopes)
        weights = sample.value_gradients.double().square().sum(2, keepdim=True)
        self.add(weight=weights.sum(1), weighted_value=(weights * sample.values).sum(1))

    def finish(self) -> dict[str, Tensor]:
        means = {name: own / self.sums["count"] for name, own in self.sums.items()}
        key_variance = (means["key_square"] - means["key"].square()).clamp(min=0)
        key_scale = means["key_slope"].mean(1, keepdim=True) + 1e-300
        key_importance = key_variance * (means["key_slope"] / key_scale + _DAMPING) * key_scale**_TRUST
        value_scale = means["value_slope"].diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-300
        weights, axes = principal(means["value_slope"] / value_scale.unsqueeze(-1))
        metric = axes * (weights + _DAMPING).sqrt().unsqueeze(1)
        centre = self.sums["weighted_value"] / (self.sums["weight"] + 1e-300)
        offset = means["value"] - centre
        covariance = means["value_square"] - _outer(means["value"]) + _outer(offset)
        variance, components = principal(metric.mT @ covariance @ metric)
        basis = metric @ components / _floored(variance, means["value"]).sqrt().unsqueeze(1)
        return {
            "keys": torch.stack([means["key"], _floored(key_variance, means["key"]).sqrt(), key_importance]),
            "values": torch.stack(
                [(centre.unsqueeze(1) @ basis)[:, 0], torch.ones_like(variance), variance * value_scale**_TRUST]
            ),
            "basis": torch.stack([basis, torch.linalg.inv(basis)]),
        }


def _outer(vectors: Tensor) -> Tensor:
    return vectors.unsqueeze(2) * vectors.unsqueeze(1)


def _floored(variance: Tensor, mean: Tensor) -> Tensor:
    """So that a direction which was constant in calibration does not leave float16's range later."""
    return variance.clamp(
        min=_LEAST_VARIANCE * (variance.amax(1, keepdim=True) + mean.square().mean(1, keepdim=True)) + 1e-8
    )
