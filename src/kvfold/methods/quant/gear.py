"""GEAR: min-max codes, outliers in float16, and a low-rank term for the error that is left."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.lazy import functional, programs, torch
from kvfold.methods.quant.coded import Codec, CodedFormat, LayerCodecs, Outliers, as_stored, min_max
from kvfold.paging.layout import PAGE_TOKENS

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape
    from kvfold.paging.programs import Book, Instruction

_GROUP = 64  # value channels that share a range
_MOST_RANK = 128
_PAGES, _PARTS, _GROUPS, _CHANNELS, _TOKENS = range(5)


@dataclass(frozen=True, kw_only=True)
class Gear(CodedFormat):
    name = "gear"
    papers = (
        Paper(
            "GEAR",
            "2403.05527",
            "Kang et al.",
            "GEAR: An Efficient KV Cache Compression Recipe for Near-Lossless Generative Inference of LLM",
        ),
    )
    depends_on_passes = True  # the pages of one pass share their low-rank factor

    bits: int = 2
    outliers: float = 0.02
    rank: int = 4
    rounds: int = 3
    backbone: str | None = None
    """`kivi` or `kcvt`. By default the first below 4 bits, as in the paper."""

    def check(self) -> None:
        self.require("bits", 2 <= self.bits <= 8, "from 2 to 8")
        self.require("outliers", 0 <= self.outliers <= 0.1, "a share from 0 to 0.1")
        self.require("rank", 0 <= self.rank <= _MOST_RANK, f"from 0 to {_MOST_RANK}")
        self.require("rounds", 1 <= self.rounds <= 100, "from 1 to 100")
        self.require("backbone", self.backbone in (None, "kivi", "kcvt"), "kivi or kcvt")

    @property
    def is_kcvt(self) -> bool:
        return self.backbone == "kcvt" if self.backbone else self.bits >= 4

    def codecs(self, model: ModelContext, shapes: dict[int, LayerShape]) -> Iterator[LayerCodecs]:
        for layer, shape in shapes.items():
            key_dim, value_dim = shape.head.padded_widths
            keys = GearCodec(self, shape.kv_heads, key_dim, are_keys=True)
            values = GearCodec(self, shape.kv_heads, value_dim, are_keys=False)
            yield LayerCodecs((layer,), keys, values, spans_heads=True)

    def token_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> float:
        if are_keys:
            ranges = 0 if self.is_kcvt else kv_heads * head_dim / PAGE_TOKENS
        else:
            ranges = 1 if self.is_kcvt else kv_heads * (1 if head_dim % _GROUP else head_dim // _GROUP)
        return kv_heads * (head_dim * (self.bits / 8 + 4 * self.outliers) + 2 * min(self.rank, head_dim)) + 4 * ranges

    def header_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> int:
        return kv_heads * head_dim * (2 * min(self.rank, head_dim) + 4 * (are_keys and self.is_kcvt))


class GearCodec(Codec):
    """With `kcvt`, a key channel has one range for the block, and a value token one for all heads."""

    def __init__(self, method: Gear, kv_heads: int, head_dim: int, *, are_keys: bool) -> None:
        super().__init__(head_dim, kv_heads)
        self._method, self._are_keys, self._rank = method, are_keys, min(method.rank, head_dim)
        self._group, channels = _GROUP if head_dim % _GROUP == 0 else head_dim, kv_heads * head_dim
        self._ranges = self.header if are_keys and method.is_kcvt else self.page
        groups = 1 if method.is_kcvt else channels // self._group
        for name in ("scale", "zero"):
            self._ranges.add(name, channels if are_keys else groups * self.tokens)
        self.add_codes(channels * method.bits)
        self._outliers = Outliers(self, round(method.outliers * kv_heads * head_dim * self.tokens))
        if self._rank:
            self.header.add("left", channels * self._rank)
            self.page.add("right", kv_heads * self._rank * self.tokens)

    def _outlier_merit(self, vectors: Tensor) -> Tensor:
        """Rank along the last axis: the extremes come first, and among like ranks those that stand furthest out."""
        most = min(math.ceil(self._method.outliers * vectors.shape[-1] / 2), vectors.shape[-1] // 2 - 1)
        merit, ranks = torch.zeros_like(vectors), torch.arange(most, 0, -1, device=vectors.device)
        for sign in (1, -1):
            extremes, indices = (sign * vectors).topk(most + 1)
            gaps = extremes[..., :-1] - extremes[..., -1:]
            merit.scatter_(-1, indices[..., :-1], ranks + gaps / (1 + gaps))
        return merit

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        method, channels = self._method, block.flatten(1, 2)
        merit = self._outlier_merit(channels) if self._are_keys else self._outlier_merit(channels.mT).mT
        is_outlier, fields = self._outliers.choose(block, merit)
        means = block.mean(3 if self._are_keys else (1, 2), keepdim=True)
        axes = {
            (True, False): (_TOKENS,),
            (True, True): (_PAGES, _TOKENS),
            (False, False): (_CHANNELS,),
            (False, True): (_PARTS, _GROUPS, _CHANNELS),
        }[self._are_keys, method.is_kcvt]
        inliers = torch.where(is_outlier, means, block).unflatten(2, (-1, self._group))
        codes, scale, zero = min_max(inliers, method.bits, axes)
        fields |= {"codes": self.pack(codes, method.bits), "scale": scale, "zero": zero}
        if self._rank:
            decoded = torch.where(is_outlier, as_stored(block), (codes * scale + zero).flatten(2, 3))
            left, right = _low_rank((block - decoded).permute(1, 2, 0, 3).flatten(2), self._rank, method.rounds)
            fields |= {"left": left.unsqueeze(0), "right": right.unflatten(2, (len(block), -1)).permute(2, 0, 1, 3)}
        return fields

    def steps(self, part: int, book: Book) -> list[Instruction]:
        def ranges(skipped: int) -> dict[str, int]:
            return {name: programs.moved(self._ranges[name], skipped) for name in ("scale", "zero")}

        bits, head_dim, rank = self._method.bits, self.head_dim, self._rank
        if self._are_keys:
            steps = [self.unpack(part, bits, **ranges(part * head_dim))]
        elif self._method.is_kcvt:
            steps = [self.unpack(part, bits), self.scale_tokens(**ranges(0))]
        else:
            steps = [self.unpack(part, bits)]
            for row in range(0, head_dim, self._group):
                group = (part * head_dim + row) // self._group
                steps.append(self.scale_tokens(row=row, rows=self._group, **ranges(group * self.tokens)))
        steps += self._outliers.steps(part)
        if rank:
            left = programs.moved(self.header["left"], part * head_dim * rank)
            right = programs.moved(self.page["right"], part * rank * self.tokens)
            steps.append(self.step(programs.Op.add_product, number=rank, table=left, source=right))
        return steps


def _low_rank(error: Tensor, rank: int, rounds: int) -> tuple[Tensor, Tensor]:
    """Factor [heads, channels, tokens] by power iteration, into [heads, channels, rank] and [heads, rank, tokens]."""
    left = torch.randn(error.shape[1], rank, generator=torch.Generator().manual_seed(0)).to(error)
    left = left.expand(len(error), -1, -1)
    for _ in range(rounds - 1):
        # The paper orthonormalises only at the end. The subspace is the same, and this way float32 does not lose it.
        left = error @ (error.mT @ torch.linalg.qr(left).Q)
    right = torch.linalg.qr(error.mT @ torch.linalg.qr(left).Q).Q
    # Scaled to about 1, so that neither factor leaves float16's range in a long block.
    scale = math.sqrt(error.shape[2])
    right = functional.pad(right, (0, rank - right.shape[2]))  # a short block has no more directions
    return error @ right / scale, right.mT * scale
