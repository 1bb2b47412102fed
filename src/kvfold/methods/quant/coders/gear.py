"""GEAR's pages: min-max codes, outliers, and a low-rank term for the error that is left."""

import math

import torch
from torch import Tensor

from kvfold.methods.quant import Gear
from kvfold.methods.quant.coders.base import Coder, EncodedPages, Outliers, min_max, stored
from kvfold.methods.quant.gear import GROUP
from kvfold.paging.programs import Book, Instruction, Op, moved, pack_codes

_PAGES, _PARTS, _GROUPS, _CHANNELS, _TOKENS = range(5)


def low_rank(error: Tensor, rank: int, rounds: int) -> tuple[Tensor, Tensor]:
    """By power iteration, for [heads, channels, tokens]: factors [heads, channels, rank] and [heads, rank, tokens]."""
    left = torch.randn(error.shape[1], rank, generator=torch.Generator().manual_seed(0)).to(error)
    left = left.expand(len(error), -1, -1)
    for _ in range(rounds - 1):
        # The paper orthonormalises only at the end. The subspace is the same, and this way float32 does not lose it.
        left = error @ (error.mT @ torch.linalg.qr(left).Q)
    right = torch.linalg.qr(error.mT @ torch.linalg.qr(left).Q).Q
    # Scaled to about 1, so that neither factor leaves float16's range in a long block.
    scale = math.sqrt(error.shape[2])
    right = torch.nn.functional.pad(right, (0, rank - right.shape[2]))  # a short block has no more directions
    return error @ right / scale, right.mT * scale


class GearCoder(Coder):
    """With `kcvt`, a key channel has one range for the block, and a value token one for all heads."""

    def __init__(self, part: Gear, heads: int, width: int, *, are_keys: bool) -> None:
        super().__init__(heads, width)
        self._part, self._are_keys, self._rank = part, are_keys, min(part.rank, width)
        self._group = GROUP if width % GROUP == 0 else width
        self._ranges = self.header if are_keys and part.is_kcvt else self.page
        groups = 1 if part.is_kcvt else heads * width // self._group
        for name in ("scale", "zero"):
            self._ranges.add(name, heads * width if are_keys else groups * self.tokens)
        self.add_codes(heads * width * part.bits)
        self._outliers = Outliers(self, round(part.outliers * heads * width * self.tokens))
        if self._rank:
            self.header.add("left", heads * width * self._rank)
            self.page.add("right", heads * self._rank * self.tokens)

    def _merit(self, vectors: Tensor) -> Tensor:
        """Along the last axis, the extremes come first, and among like ranks those that stand furthest out."""
        most = min(math.ceil(self._part.outliers * vectors.shape[-1] / 2), vectors.shape[-1] // 2 - 1)
        merit, ranks = torch.zeros_like(vectors), torch.arange(most, 0, -1, device=vectors.device)
        for sign in (1, -1):
            extremes, places = (sign * vectors).topk(most + 1)
            gaps = extremes[..., :-1] - extremes[..., -1:]
            merit.scatter_(-1, places[..., :-1], ranks + gaps / (1 + gaps))
        return merit

    def encode(self, block: Tensor) -> EncodedPages:
        part, rows = self._part, block.flatten(1, 2)
        merit = self._merit(rows) if self._are_keys else self._merit(rows.mT).mT
        is_outlier, fields = self._outliers.choose(block, merit)
        means = block.mean(3 if self._are_keys else (1, 2), keepdim=True)
        axes = {
            (True, False): (_TOKENS,),
            (True, True): (_PAGES, _TOKENS),
            (False, False): (_CHANNELS,),
            (False, True): (_PARTS, _GROUPS, _CHANNELS),
        }[self._are_keys, part.is_kcvt]
        codes, scale, zero = min_max(
            torch.where(is_outlier, means, block).unflatten(2, (-1, self._group)), part.bits, axes
        )
        fields |= {"codes": pack_codes(codes.flatten(1, 3), part.bits), "scale": scale, "zero": zero}
        if self._rank:
            decoded = torch.where(is_outlier, stored(block), (codes * scale + zero).flatten(2, 3))
            left, right = low_rank((block - decoded).permute(1, 2, 0, 3).flatten(2), self._rank, part.rounds)
            fields |= {"left": left.unsqueeze(0), "right": right.unflatten(2, (len(block), -1)).permute(2, 0, 1, 3)}
        return EncodedPages(self.page.fill(**fields), self.header.fill(**fields) if self.header.nbytes else None)

    def steps(self, part: int, book: Book) -> list[Instruction]:
        def ranges(skipped: int) -> dict[str, int]:
            return {name: moved(self._ranges[name], skipped) for name in ("scale", "zero")}

        bits, width, rank = self._part.bits, self.width, self._rank
        if self._are_keys:
            steps = [self.codes(part, bits, **ranges(part * width))]
        elif self._part.is_kcvt:
            steps = [self.codes(part, bits), self.step(Op.scale_tokens, **ranges(0))]
        else:
            steps = [self.codes(part, bits)]
            for row in range(0, width, self._group):
                group = (part * width + row) // self._group
                steps.append(self.step(Op.scale_tokens, row=row, rows=self._group, **ranges(group * self.tokens)))
        steps += self._outliers.steps(part)
        if rank:
            left, right = (
                moved(self.header["left"], part * width * rank),
                moved(self.page["right"], part * rank * self.tokens),
            )
            steps.append(self.step(Op.add_product, number=rank, table=left, source=right))
        return steps
