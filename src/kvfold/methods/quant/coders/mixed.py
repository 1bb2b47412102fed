"""The pages of `mixed`: every channel has its own number of bits, and every token of a head one scale."""

import itertools

import torch
from torch import Tensor

from kvfold.methods.quant.coders.base import TINY, Coder, EncodedPages, stored
from kvfold.models.rotary import Rotary
from kvfold.paging.programs import NONE, Book, Instruction, Op, moved, pack_codes

# For a unit Gaussian: Lloyd and Max's positive levels up to 4 bits, the best even step from 5 bits on, and the errors.
_LEVELS = (
    (0.7979,),
    (0.4528, 1.5104),
    (0.2451, 0.7560, 1.3439, 2.1519),
    (0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326),
)
_STEPS = (0.1881, 0.1041, 0.0569, 0.0308)
ERRORS = (1, 0.3634, 0.1175, 0.03455, 0.009501, 0.003495, 0.00104, 0.0003043, 0.00008769)
_WORD_BITS = 32
_STRETCHES = (1, 1.15, 1.4)  # of a token's scale, which spare the channels that matter from being clipped


def levels_of(bits: int) -> Tensor:
    if bits > len(_LEVELS):
        return torch.arange(2**bits).sub((2**bits - 1) / 2).mul(_STEPS[bits - len(_LEVELS) - 1])
    positive = torch.tensor(_LEVELS[bits - 1])
    return torch.cat([-positive.flip(0), positive])


def share_bits(importances: list[Tensor], mean: float, step: int) -> list[Tensor]:
    """Widths for rows of channels, with the least sum of importance times error. Each row's total is a multiple of
    `step`, so that its words are full and few rows differ in size.
    """
    errors = torch.tensor(ERRORS, dtype=torch.float64)
    # What each further bit of each channel gains. That falls from bit to bit, so taking the best is optimal.
    ranked = [
        (own.double().reshape(-1, 1) * -errors.diff()).flatten().sort(descending=True, stable=True)
        for own in importances
    ]
    gains = [own.values[: len(own.values) // step * step].view(-1, step).sum(1) for own in ranked]
    owners = torch.cat([torch.full((len(own),), row) for row, own in enumerate(gains)])
    wanted = int(mean * sum(own.numel() for own in importances) / step)
    counts = owners[torch.cat(gains).argsort(descending=True, stable=True)[:wanted]].bincount(minlength=len(gains))
    return [
        (order[: int(count) * step] // (len(ERRORS) - 1)).bincount(minlength=own.numel()).view(own.shape)
        for own, (_, order), count in zip(importances, ranked, counts, strict=True)
    ]


def row_step(channels: int) -> int:
    """About half a bit a channel."""
    return _WORD_BITS * max(channels // (2 * _WORD_BITS), 1)


class MixedCoder(Coder):
    """All tensors are [heads, channels]. A channel with no bits is its mean."""

    def __init__(self, bits: Tensor, mean: Tensor, spread: Tensor, importance: Tensor, rotary: Rotary | None) -> None:
        super().__init__(len(bits), bits.shape[1], rotary)
        self._bits, self._mean, self._spread = bits.to(mean.device), mean.unsqueeze(-1), spread.unsqueeze(-1)
        self._weights = (importance / importance.amax(1, keepdim=True).clamp(min=1e-30)).unsqueeze(-1)
        self._is_coded = (self._bits > 0).unsqueeze(-1)
        widths = [own for own in self._bits.unique().tolist() if own]
        self._by_width = [((self._bits == own).flatten().nonzero()[:, 0], levels_of(own).to(mean)) for own in widths]
        self.add_codes(int(bits.sum()))
        self.page.add("scale", self.parts * self.tokens)

    def _quantise(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        rows = numbers.flatten(-3, -2)
        codes, decoded = torch.zeros_like(rows, dtype=torch.int64), torch.zeros_like(rows)
        for chosen, levels in self._by_width:
            own = torch.bucketize(rows.index_select(-2, chosen), (levels[1:] + levels[:-1]) / 2)
            codes.index_copy_(-2, chosen, own)
            decoded.index_copy_(-2, chosen, levels[own])
        return codes.view(numbers.shape), decoded.view(numbers.shape)

    def encode(self, block: Tensor) -> EncodedPages:
        numbers = (block - self._mean) / self._spread * self._is_coded
        size = numbers.norm(dim=2, keepdim=True) / self._is_coded.sum(1, keepdim=True).clamp(min=1).sqrt()
        scales = stored(size * block.new_tensor(_STRETCHES).view(-1, 1, 1, 1, 1))
        codes, decoded = self._quantise(numbers / scales.clamp(min=TINY))
        best = ((decoded * scales - numbers).square() * self._weights).sum(3, keepdim=True).min(0, keepdim=True).indices
        packed = pack_codes(codes.take_along_dim(best, 0)[0].flatten(1, 2), self._bits.flatten())
        return EncodedPages(self.page.fill(codes=packed, scale=scales.take_along_dim(best, 0)[0]))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        steps, row, first = [], 0, int(self._bits[:part].sum())
        spread = self._spread[part, :, 0]
        for bits, run in itertools.groupby(self._bits[part].tolist()):
            rows = len(list(run))
            own, table, zero = spread[row : row + rows], NONE, NONE
            if bits > len(_LEVELS):
                levels = levels_of(bits).to(own)
                own, zero = own * (levels[1] - levels[0]), book.add(own * levels[0])
            elif bits:
                table = book.levels(levels_of(bits))
            operands = {"source": self.page["codes"], "table": table, "scale": book.add(own), "zero": zero}
            steps.append(self.step(Op.codes, row=row, rows=rows, first=first, number=bits, **operands))
            row, first = row + rows, first + rows * bits
        scale, mean = moved(self.page["scale"], part * self.tokens), book.add(self._mean[part])
        return [*steps, self.step(Op.scale_tokens, scale=scale, table=mean)]
