"""Palu's pages: one latent for a group of heads, from which each head's keys or values are rebuilt."""

import torch
from torch import Tensor

from kvfold.methods.quant.adapters.linear import hadamard
from kvfold.methods.quant.coders.base import TINY, Coder, EncodedPages
from kvfold.models.rotary import Rotary
from kvfold.paging.codec import round_scales
from kvfold.paging.programs import Book, Instruction, Op, moved, pack_codes

_LEAST_SINGULAR = 1e-4  # of the largest, so that a direction which calibration never saw is not blown up


def factors(vectors: Tensor, singular: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Up [channels, rank], and the map from a projection's output to the latent [rank, channels].

    With W S = U diag(s) V^T, Palu's latent sqrt(s) V^T S^-1 x equals U^T W x / sqrt(s). So it follows from the output.
    """
    roots = singular[:rank].clamp(min=_LEAST_SINGULAR * float(singular[0]) + TINY).sqrt()
    return vectors[:, :rank] * roots, (vectors[:, :rank] / roots).T


class PaluCoder(Coder):
    """A row has all the KV heads of a layer, and a latent for each group of them."""

    def __init__(
        self, bits: int, rank: int, rotary: Rotary | None, vectors: Tensor, singular: Tensor, bias: Tensor
    ) -> None:
        super().__init__(len(bias), bias.shape[1], rotary)
        self._bits, self._rank, self._bias, self._groups = bits, rank, bias.unsqueeze(-1), len(vectors)
        up, down = map(
            torch.stack, zip(*(factors(*own, rank) for own in zip(vectors, singular, strict=True)), strict=True)
        )
        # The leading channels of a latent are far larger than the rest, which a token's one range could not bear.
        turn = hadamard(rank).to(up) if bits < 16 else torch.eye(rank).to(up)
        self._up, self._down = (up @ turn.T).view(self.parts, self.width, rank), turn @ down
        if bits == 16:
            self.page.add("latent", self._groups * rank * self.tokens)
            return
        self.add_codes(self._groups * rank * bits)
        for name in ("scale", "zero"):
            self.page.add(name, self._groups * self.tokens)

    def encode(self, block: Tensor) -> EncodedPages:
        latent = self._down @ (block - self._bias).reshape(len(block), self._groups, -1, self.tokens)
        if self._bits == 16:
            return EncodedPages(self.page.fill(latent=latent))
        top, low, high = 2**self._bits - 1, latent.amin(2, keepdim=True), latent.amax(2, keepdim=True)
        # A whole number of steps lies below zero, so the range has to include it.
        low, high = low.clamp(min=-torch.finfo(torch.float16).max / 2, max=0), high.clamp(min=0)
        scale = round_scales((high - low) / top).float().clamp(min=2**-24)
        zero = (-low / scale).round()
        codes = pack_codes(((latent / scale).round() + zero).clamp(0, top).flatten(1, 2), self._bits)
        return EncodedPages(self.page.fill(codes=codes, scale=scale, zero=-zero * scale))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        group, rank, page = part * self._groups // self.parts, self._rank, self.page
        if self._bits == 16:
            steps = [self.step(Op.halves, rows=rank, source=moved(page["latent"], group * rank * self.tokens))]
        else:
            ranges = {name: moved(page[name], group * self.tokens) for name in ("scale", "zero")}
            steps = [
                self.step(
                    Op.codes, rows=rank, first=group * rank * self._bits, number=self._bits, source=page["codes"]
                ),
                self.step(Op.scale_tokens, rows=rank, **ranges),
            ]
        steps.append(self.step(Op.project, number=rank, table=book.add(self._up[part])))
        return steps + [self.step(Op.scale_rows, zero=book.add(self._bias[part]))] * bool(self._bias.any())
