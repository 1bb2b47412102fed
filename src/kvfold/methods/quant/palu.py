"""Palu: a group of KV heads shares one latent, whose rank follows the importance of its projection."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.calibration.fitting import Sums, principal_axes
from kvfold.methods.lazy import codec, programs, torch
from kvfold.methods.quant.coded import TINY, Codec, CodedFormat, LayerCodecs
from kvfold.methods.quant.transforms import hadamard
from kvfold.paging.layout import MAX_WIDTH
from kvfold.utils.errors import RecipeError, UnsupportedModelError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.calibration.passes import Sample
    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape
    from kvfold.models.rotary import Rotary
    from kvfold.paging.programs import Book, Instruction

_SIDES = "key", "value"
_RANK_STEP = 32
_LEAST_SINGULAR = 1e-4  # of the largest, so that a direction which calibration never saw is not blown up


@dataclass(frozen=True, kw_only=True)
class Palu(CodedFormat):
    name = "palu"
    papers = (Paper("Palu", "2407.21118", "Chang et al.", "Palu: Compressing KV-Cache with Low-Rank Projection"),)
    calibration_cost = 300

    rank: float = 0.7
    """The share of the full rank that is kept."""
    group: int = 4
    bits: int = 16

    def check(self) -> None:
        self.require("rank", 0 < self.rank <= 1, "the share to keep, above 0 and at most 1")
        self.require("group", 1 <= self.group <= 64, "from 1 to 64")
        self.require("bits", self.bits == 16 or 2 <= self.bits <= 8, "from 2 to 8, or 16")

    def _group_size(self, shape: LayerShape) -> int:
        """Return the most heads, up to `group`, that divide the layer's."""
        most = min(self.group, MAX_WIDTH // max(shape.head.padded_widths))
        return max(size for size in range(1, most + 1) if shape.kv_heads % size == 0)

    def codecs(self, model: ModelContext, shapes: dict[int, LayerShape]) -> Iterator[LayerCodecs]:
        full = torch.tensor([[shape.kv_heads * size for size in shape.head.padded_widths] for shape in shapes.values()])
        importances = torch.stack([model.fitted(self, layer, "importance", 2).cpu() for layer in shapes])
        ranks = share_ranks(importances, full, self.rank).tolist()
        for (layer, shape), layer_ranks in zip(shapes.items(), ranks, strict=True):
            groups, codecs = shape.kv_heads // self._group_size(shape), []
            for side, head_dim, total in zip(_SIDES, shape.head.padded_widths, layer_ranks, strict=True):
                rank = size = self._group_size(shape) * head_dim
                if not math.isclose(total, groups * size):
                    rank = min(max(round(total / groups / _RANK_STEP), 1) * _RANK_STEP, size)
                tensors = (
                    model.fitted(self, layer, f"{side}_vectors", groups, size, size),
                    model.fitted(self, layer, f"{side}_singular", groups, size),
                    model.fitted(self, layer, f"{side}_bias", shape.kv_heads, head_dim),
                )
                codecs.append(PaluCodec(self.bits, rank, model.rotaries[layer] if side == "key" else None, *tensors))
            yield LayerCodecs((layer,), codecs[0], codecs[1], spans_heads=True)

    def token_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> float:
        ranges = (self.bits < 16) * math.ceil(kv_heads / self.group)
        return kv_heads * head_dim * self.rank * self.bits / 8 + 4 * ranges

    def check_sizable(self) -> None:
        raise RecipeError("palu's ranks, and so its size, come from its calibration. Measure it with kvfold eval.")

    @property
    def calibrated_as(self) -> str:
        return f"palu(group={self.group})"

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Find each projection's whitened SVD, which has the eigenvectors of its outputs' second moments."""
        by_layer = {layer: Sums() for layer in context.full_layers}
        for sample in context.samples(by_layer, "next_token"):
            self._add_sample(context, by_layer[sample.layer], sample)
        fit = {}
        for layer, sums in by_layer.items():
            fit[layer] = {"importance": torch.stack([sums[f"{side}_fisher"].sqrt().mean() for side in _SIDES])}
            for side in _SIDES:
                variances, vectors = principal_axes(sums[f"{side}_moments"] / context.tokens)
                fit[layer] |= {f"{side}_vectors": vectors, f"{side}_singular": variances.sqrt()}
                fit[layer][f"{side}_bias"] = sums[f"{side}_bias"]
        return fit

    def _add_sample(self, context: CalibrationContext, sums: Sums, sample: Sample) -> None:
        if sample.inputs is None:
            raise UnsupportedModelError(
                "palu needs the input of each attention module, and this model does not show it."
            )
        keys, key_gradients = (context.unrotate(sample.layer, tensor) for tensor in (sample.keys, sample.key_gradients))
        group_size = self._group_size(context.spec.layers[sample.layer])
        sides = ("key", keys, key_gradients), ("value", sample.values, sample.value_gradients)
        for side, vectors, gradients in sides:
            bias = torch.zeros_like(vectors[:, 0])
            model_bias = getattr(getattr(sample.module, f"{side[0]}_proj", None), "bias", None)
            if isinstance(model_bias, torch.Tensor) and not hasattr(sample.module, f"{side[0]}_norm"):
                bias[:, : len(model_bias) // len(bias)] = model_bias.detach().view(len(bias), -1)
            grouped = (vectors - bias.unsqueeze(1)).mT.reshape(-1, group_size * bias.shape[1], vectors.shape[1])
            sums[f"{side}_bias"] = bias
            fisher = (gradients.mT @ sample.inputs).square()
            sums.add(**{f"{side}_moments": grouped @ grouped.mT, f"{side}_fisher": fisher})


def share_ranks(importances: Tensor, full: Tensor, share: float) -> Tensor:
    """Divide this share of the `full` ranks in proportion to the importances. No rank exceeds its full one."""
    weights, is_full = importances.double() + 1e-300, torch.zeros_like(full, dtype=torch.bool)
    while not is_full.all():
        ranks = torch.where(
            is_full, full, weights * (share * full.sum() - full[is_full].sum()) / weights[~is_full].sum()
        )
        if not (ranks > full).any():
            return ranks
        is_full |= ranks > full
    return full.double()


def factors(vectors: Tensor, singular: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the up-projection [channels, rank], and the map from a projection's output to the latent [rank, channels].

    With W S = U diag(s) V^T, Palu's latent sqrt(s) V^T S^-1 x equals U^T W x / sqrt(s). So it follows from the output.
    """
    roots = singular[:rank].clamp(min=_LEAST_SINGULAR * float(singular[0]) + TINY).sqrt()
    return vectors[:, :rank] * roots, (vectors[:, :rank] / roots).T


class PaluCodec(Codec):
    """A row has all the KV heads of a layer, and a page has a latent for each group of them."""

    def __init__(
        self, bits: int, rank: int, rotary: Rotary | None, vectors: Tensor, singular: Tensor, bias: Tensor
    ) -> None:
        super().__init__(bias.shape[1], len(bias), rotary)
        self._bits, self._rank, self._bias, self._groups = bits, rank, bias.unsqueeze(-1), len(vectors)
        by_group = [factors(*group, rank) for group in zip(vectors, singular, strict=True)]
        up, down = map(torch.stack, zip(*by_group, strict=True))
        # The leading channels of a latent are far larger than the rest, which a token's one range could not bear.
        rotation = hadamard(rank).to(up) if bits < 16 else torch.eye(rank).to(up)
        self._up, self._down = (up @ rotation.T).view(self.parts, self.head_dim, rank), rotation @ down
        if bits == 16:
            self.page.add("latent", self._groups * rank * self.tokens)
            return
        self.add_codes(self._groups * rank * bits)
        for name in ("scale", "zero"):
            self.page.add(name, self._groups * self.tokens)

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        latent = self._down @ (block - self._bias).reshape(len(block), self._groups, -1, self.tokens)
        if self._bits == 16:
            return {"latent": latent}
        top, low, high = 2**self._bits - 1, latent.amin(2, keepdim=True), latent.amax(2, keepdim=True)
        # A whole number of steps lies below zero, so the range has to include it.
        low, high = low.clamp(min=-torch.finfo(torch.float16).max / 2, max=0), high.clamp(min=0)
        scale = codec.round_scales((high - low) / top).float().clamp(min=2**-24)
        zero = (-low / scale).round()
        codes = ((latent / scale).round() + zero).clamp(0, top)
        return {"codes": self.pack(codes, self._bits), "scale": scale, "zero": -zero * scale}

    def steps(self, part: int, book: Book) -> list[Instruction]:
        group, rank, page, ops = part * self._groups // self.parts, self._rank, self.page, programs.Op
        if self._bits == 16:
            latent = programs.moved(page["latent"], group * rank * self.tokens)
            steps = [self.step(ops.halves, rows=rank, source=latent)]
        else:
            ranges = {name: programs.moved(page[name], group * self.tokens) for name in ("scale", "zero")}
            steps = [
                self.step(
                    ops.codes, rows=rank, first=group * rank * self._bits, number=self._bits, source=page["codes"]
                ),
                self.scale_tokens(rows=rank, **ranges),
            ]
        steps.append(self.step(ops.project, number=rank, table=book.add(self._up[part])))
        return steps + [self.step(ops.scale_rows, zero=book.add(self._bias[part]))] * bool(self._bias.any())
