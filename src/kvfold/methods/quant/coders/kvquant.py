"""KVQuant's pages: codes from a calibrated table, and outliers as they are."""

import math

import torch
from torch import Tensor

from kvfold.methods.quant import KVQuant
from kvfold.methods.quant.coders.base import TINY, Coder, EncodedPages, Outliers, nearest, stored
from kvfold.models.rotary import Rotary
from kvfold.paging.programs import Book, Instruction, Op, pack_codes


class Keys(Coder):
    """Each channel has a calibrated range, and what lies beyond it is an outlier."""

    def __init__(self, part: KVQuant, heads: int, width: int, rotary: Rotary, ranges: Tensor, levels: Tensor) -> None:
        super().__init__(heads, width, rotary)
        low, high = ranges.unsqueeze(-1)
        self._bits, self._levels, self._middle, self._reach = part.bits, levels, (high + low) / 2, (high - low) / 2
        self.add_codes(heads * width * part.bits)
        self._outliers = Outliers(self, math.ceil(part.outliers * heads * width * self.tokens))

    def encode(self, block: Tensor) -> EncodedPages:
        offsets = block - self._middle
        _, outliers = self._outliers.choose(block, offsets.abs() - self._reach)
        codes = nearest(offsets / self._reach.clamp(min=TINY), self._levels)
        return EncodedPages(self.page.fill(codes=pack_codes(codes.flatten(1, 2), self._bits), **outliers))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        ranges = {"scale": book.add(self._reach[part]), "zero": book.add(self._middle[part])}
        return [self.codes(part, self._bits, table=book.levels(self._levels), **ranges), *self._outliers.steps(part)]


def value_ranges(tokens: Tensor, part: KVQuant) -> tuple[Tensor, Tensor, Tensor]:
    """For [..., channels of all heads, tokens]: each token's outliers, and the middle and the reach of the rest."""
    each = part.value_outliers(tokens.shape[-2])
    (highest, above), (lowest, below) = (tokens.topk(each + 1, dim=-2, largest=own) for own in (True, False))
    extremes = torch.cat([above[..., :each, :], below[..., :each, :]], dim=-2)
    high, low = highest[..., each:, :], lowest[..., each:, :]
    return torch.zeros_like(tokens).scatter_(-2, extremes, 1), stored((high + low) / 2), stored((high - low) / 2)


class Values(Coder):
    """Each token has its own range, over all heads."""

    def __init__(self, part: KVQuant, heads: int, width: int, levels: Tensor) -> None:
        super().__init__(heads, width)
        self._part, self._levels = part, levels
        self.add_codes(heads * width * part.bits)
        self.page.add("middle", self.tokens)
        self.page.add("reach", self.tokens)
        self._outliers = Outliers(self, 2 * part.value_outliers(heads * width) * self.tokens)

    def encode(self, block: Tensor) -> EncodedPages:
        is_outlier, middle, reach = value_ranges(tokens := block.flatten(1, 2), self._part)
        _, outliers = self._outliers.choose(block, is_outlier)
        codes = pack_codes(nearest((tokens - middle) / reach.clamp(min=TINY), self._levels), self._part.bits)
        return EncodedPages(self.page.fill(codes=codes, middle=middle, reach=reach, **outliers))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        return [
            self.codes(part, self._part.bits, table=book.levels(self._levels)),
            self.step(Op.scale_tokens, scale=self.page["reach"], zero=self.page["middle"]),
            *self._outliers.steps(part),
        ]
