"""MiniCache: neighbouring layers share the direction of each key and value, and each keeps its length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.lazy import programs, torch
from kvfold.methods.quant.coded import TINY, Codec, CodedFormat, LayerCodecs, min_max
from kvfold.methods.quant.quantized import Q4
from kvfold.paging.layout import CODE_BLOCK, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape
    from kvfold.paging.programs import Book, Instruction

_LEAST_SINE = 1e-3


@dataclass(frozen=True, kw_only=True)
class MiniCache(CodedFormat):
    name = "minicache"
    papers = (
        Paper(
            "MiniCache",
            "2405.14366",
            "Liu et al.",
            "MiniCache: KV Cache Compression in Depth Dimension for Large Language Models",
        ),
    )

    bits: int = 16
    t: float = 0.6
    """How far the direction lies from the lower layer's towards the upper one's."""
    gamma: float = 0.05
    """The share of the tokens, those that differ most, that are not merged."""
    start: float = 0.5
    """The share of the layers below the first pair."""

    def check(self) -> None:
        self.require("bits", self.bits in (2, 4, 8, 16), "2, 4, 8 or 16")
        for option in ("t", "gamma", "start"):
            self.require(option, 0 <= getattr(self, option) <= 1, "from 0 to 1")

    @property
    def unmerged_tokens(self) -> int:
        """In each page."""
        return math.ceil(self.gamma * PAGE_TOKENS - 1e-9)

    def coded_layers(self, full_layers: Sequence[int]) -> Sequence[int]:
        upper = full_layers[int(len(full_layers) * self.start) :]
        return upper[: len(upper) // 2 * 2]

    def codecs(self, model: ModelContext, shapes: dict[int, LayerShape]) -> Iterator[LayerCodecs]:
        # A layer that later layers attend to as well is stored only after those, too late to be merged.
        unshared = [layer for layer in shapes if model.spec.readers[layer] == 1]
        layers = self.coded_layers(unshared)
        pairs = [pair for pair in zip(layers[::2], layers[1::2], strict=True) if shapes[pair[0]] == shapes[pair[1]]]
        if not pairs:
            count = len(unshared) - int(len(unshared) * self.start)
            raise RecipeError(
                f"minicache finds no two like layers with full attention among the last {count}."
                + " Lower start." * bool(self.start)
            )
        for pair in pairs:
            key_dim, value_dim = shapes[pair[0]].head.padded_widths
            yield LayerCodecs(pair, MiniCodec(self, key_dim, are_keys=True), MiniCodec(self, value_dim, are_keys=False))

    def uncoded_layouts(self, head: HeadShape) -> Layouts:
        if self.bits < 16:
            return Q4(key_bits=self.bits, value_bits=self.bits, sinks=self.sinks, recent=self.recent).layouts(head)
        pages = (PageFormat.plain(head.half_dtype, PAGE_TOKENS, head_dim) for head_dim in head.padded_widths)
        keys, values = (Layout(page, head.half_dtype, self.sinks, self.recent, CODE_BLOCK) for page in pages)
        return keys, values

    def token_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> float:
        ranges = (self.bits < 16) * 4 * (head_dim / PAGE_TOKENS if are_keys else 1)
        unmerged = self.unmerged_tokens / PAGE_TOKENS * (4 * head_dim + 2)
        return kv_heads * (head_dim * self.bits / 8 + ranges + unmerged + 4) / 2

    def _mean_token_bytes(self, head_dim: int, *, are_keys: bool) -> float:
        uncoded = head_dim * (self.bits + (self.bits < 16) * 32 / PAGE_TOKENS) / 8
        return self.start * uncoded + (1 - self.start) * super()._mean_token_bytes(head_dim, are_keys=are_keys)


def merge(pair: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """Interpolate two layers, [pages, 2, head_dim, tokens], on the sphere.

    Returns the direction that lies `share` of the way to the upper layer's, both lengths, and the angle between them.
    """
    lengths = pair.norm(dim=2, keepdim=True)
    lower, upper = (pair / lengths.clamp(min=TINY)).unbind(1)
    # Unlike the arc cosine, this is precise near 0. A zero vector takes the other's direction, and has no angle.
    angle = 2 * torch.atan2((lower - upper).norm(dim=1, keepdim=True), (lower + upper).norm(dim=1, keepdim=True))
    angle = angle * (lengths > 0).all(1)
    is_curved = angle.sin() > _LEAST_SINE
    first, second = (
        torch.where(is_curved, (weight * angle).sin(), weight + _LEAST_SINE) for weight in (1 - share, share)
    )
    direction = first * lower + second * upper
    return direction / direction.norm(dim=1, keepdim=True).clamp(min=TINY), lengths, angle


class MiniCodec(Codec):
    """A row has one KV head of both layers."""

    def __init__(self, method: MiniCache, head_dim: int, *, are_keys: bool) -> None:
        super().__init__(head_dim, parts=2)
        self._method, self._are_keys = method, are_keys
        self.largest = 2 * self.largest / math.sqrt(head_dim)  # a vector's length is stored as one float16
        self.page.add("lengths", 2 * self.tokens)
        self.page.add("tokens", method.unmerged_tokens)
        self.page.add("exact", 2 * method.unmerged_tokens * head_dim)
        if method.bits == 16:
            self.page.add("direction", head_dim * self.tokens)
            return
        self.add_codes(head_dim * method.bits)
        for name in ("scale", "zero"):
            self.page.add(name, head_dim if are_keys else self.tokens)

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        bits, (direction, lengths, angle) = self._method.bits, merge(block, self._method.t)
        tokens = angle.flatten(1).topk(self._method.unmerged_tokens).indices
        exact = block.take_along_dim(tokens[:, None, None], 3).mT
        fields = {"lengths": lengths, "tokens": tokens, "exact": exact, "direction": direction}
        if bits < 16:
            codes, fields["scale"], fields["zero"] = min_max(direction, bits, (2 if self._are_keys else 1,))
            fields["codes"] = self.pack(codes, bits)
        return fields

    def steps(self, part: int, book: Book) -> list[Instruction]:
        page, bits, unmerged = self.page, self._method.bits, self._method.unmerged_tokens
        if bits == 16:
            steps = [self.step(programs.Op.halves, source=page["direction"])]
        elif self._are_keys:
            steps = [self.unpack(0, bits, scale=page["scale"], zero=page["zero"])]
        else:
            steps = [self.unpack(0, bits), self.scale_tokens(scale=page["scale"], zero=page["zero"])]
        exact = programs.moved(page["exact"], part * unmerged * self.head_dim)
        return [
            *steps,
            self.scale_tokens(scale=programs.moved(page["lengths"], part * self.tokens)),
            self.step(programs.Op.exact_tokens, number=unmerged, table=page["tokens"], source=exact),
        ]
