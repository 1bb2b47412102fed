"""MiniCache's pages: one direction for a token in two neighbouring layers, and its length in each."""

import math

import torch
from torch import Tensor

from kvfold.methods.quant import MiniCache
from kvfold.methods.quant.coders.base import TINY, Coder, EncodedPages, min_max
from kvfold.paging.codec import LARGEST
from kvfold.paging.programs import Book, Instruction, Op, moved, pack_codes

_LEAST_SINE = 1e-3


def merge(pair: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """From [pages, 2, channels, tokens]: the direction that lies `share` of the way from the lower layer's to the
    upper one's, both lengths, and the angle between the two.
    """
    lengths = pair.norm(dim=2, keepdim=True)
    lower, upper = (pair / lengths.clamp(min=TINY)).unbind(1)
    # Unlike the arc cosine, this is precise near 0. A zero vector takes the other's direction, and has no angle.
    angle = 2 * torch.atan2((lower - upper).norm(dim=1, keepdim=True), (lower + upper).norm(dim=1, keepdim=True))
    angle = angle * (lengths > 0).all(1)
    is_curved = angle.sin() > _LEAST_SINE
    first, second = (torch.where(is_curved, (own * angle).sin(), own + _LEAST_SINE) for own in (1 - share, share))
    direction = first * lower + second * upper
    return direction / direction.norm(dim=1, keepdim=True).clamp(min=TINY), lengths, angle


class MiniCoder(Coder):
    def __init__(self, part: MiniCache, width: int, *, are_keys: bool) -> None:
        super().__init__(2, width)
        self._part, self._are_keys, self._exact = part, are_keys, math.ceil(part.gamma * self.tokens - 1e-9)
        self.largest = 2 * LARGEST / math.sqrt(width)  # a vector's length is stored as one float16
        self.page.add("lengths", 2 * self.tokens)
        self.page.add("tokens", self._exact)
        self.page.add("exact", 2 * self._exact * width)
        if part.bits == 16:
            self.page.add("direction", width * self.tokens)
            return
        self.add_codes(width * part.bits)
        for name in ("scale", "zero"):
            self.page.add(name, width if are_keys else self.tokens)

    def encode(self, block: Tensor) -> EncodedPages:
        direction, lengths, angle = merge(block, self._part.t)
        tokens = angle.flatten(1).topk(self._exact).indices
        exact = block.take_along_dim(tokens[:, None, None], 3).mT
        fields = {"lengths": lengths, "tokens": tokens, "exact": exact, "direction": direction}
        if self._part.bits < 16:
            codes, fields["scale"], fields["zero"] = min_max(direction, self._part.bits, (2 if self._are_keys else 1,))
            fields["codes"] = pack_codes(codes, self._part.bits)
        return EncodedPages(self.page.fill(**fields))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        page, bits = self.page, self._part.bits
        if bits == 16:
            steps = [self.step(Op.halves, source=page["direction"])]
        elif self._are_keys:
            steps = [self.codes(0, bits, scale=page["scale"], zero=page["zero"])]
        else:
            steps = [self.codes(0, bits), self.step(Op.scale_tokens, scale=page["scale"], zero=page["zero"])]
        exact = moved(page["exact"], part * self._exact * self.width)
        return [
            *steps,
            self.step(Op.scale_tokens, scale=moved(page["lengths"], part * self.tokens)),
            self.step(Op.exact_tokens, number=self._exact, table=page["tokens"], source=exact),
        ]
