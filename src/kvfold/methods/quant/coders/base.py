"""The contract of a coder, and the steps that several share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.models.rotary import Rotary
from kvfold.paging.codec import LARGEST, round_scales, saturate
from kvfold.paging.layout import PAGE_TOKENS, PageFormat
from kvfold.paging.programs import HEADER, NONE, PAGE, Book, Fields, Instruction, Op, code_words, moved

TINY = 1e-12


@dataclass(frozen=True)
class EncodedPages:
    pages: Tensor
    header: Tensor | None = None


class Coder(ABC):
    """For one side of one stored head, whose row has `parts` vectors side by side: KV heads, or layers."""

    tokens = PAGE_TOKENS
    largest = LARGEST
    """The largest magnitude that it can encode."""

    def __init__(self, parts: int, width: int, rotary: Rotary | None = None) -> None:
        self.parts, self.width = parts, width
        self.rotary = rotary if rotary and len(rotary.frequencies) else None
        """If it is set, `encode` is given the keys as they were before the rotary embedding."""
        self.page, self.header = Fields(PAGE), Fields(HEADER)

    @property
    def format(self) -> PageFormat:
        return PageFormat.coded(self.tokens, self.parts * self.width, self.page.nbytes)

    @abstractmethod
    def encode(self, block: Tensor) -> EncodedPages:
        """A block is the pages that are packed together: float32 [pages, parts, channels, tokens]."""

    @abstractmethod
    def steps(self, part: int, book: Book) -> list[Instruction]: ...

    def program(self, part: int, book: Book) -> list[Instruction]:
        if not self.rotary:
            return self.steps(part, book)
        angles = self.rotary.frequencies.unsqueeze(1) * torch.arange(self.tokens)
        table = book.add(torch.stack([angles.cos(), angles.sin()], dim=1))
        turn = self.step(Op.rotate, first=self.rotary.interleaved, number=len(angles), table=table)
        return [*self.steps(part, book), turn]

    def step(self, op: Op, **fields: int) -> Instruction:
        """On the whole tile, unless the fields say otherwise."""
        return Instruction(op, 0, self.width, 0, self.tokens)._replace(**fields)  # type: ignore[arg-type]

    def add_codes(self, bits: int, name: str = "codes", tokens: int | None = None) -> None:
        """Room for a token's bits over all parts."""
        self.page.add(name, 2 * code_words(bits) * (tokens or self.tokens))

    def codes(self, part: int, bits: int, **fields: int) -> Instruction:
        """Of a page in which every number has this many bits."""
        return self.step(Op.codes, first=part * self.width * bits, number=bits, source=self.page["codes"], **fields)


def stored(numbers: Tensor) -> Tensor:
    """As they will be read back, which is what codes have to be made against."""
    return saturate(numbers, torch.float16).float()


def min_max(numbers: Tensor, bits: int, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, and a scale and a zero for each group that the axes span."""
    low, high = numbers.amin(axes, keepdim=True), numbers.amax(axes, keepdim=True)
    scale, zero = round_scales((high - low) / (2**bits - 1)).float(), stored(low)
    return ((numbers - zero) / torch.where(scale > 0, scale, 1)).round().clamp(0, 2**bits - 1), scale, zero


def nearest(numbers: Tensor, levels: Tensor) -> Tensor:
    """Indices into rising levels."""
    return torch.bucketize(numbers.contiguous(), (levels[1:] + levels[:-1]) / 2)


class Outliers:
    """A page's room for some numbers as they are, each with its place."""

    def __init__(self, coder: Coder, count: int) -> None:
        self._coder, self.count = coder, min(count, coder.parts * coder.width * coder.tokens, (1 << 16) - 1)
        for name, size in (("bounds", coder.parts + 1), ("places", self.count), ("outliers", self.count)):
            coder.page.add(name, size)

    def choose(self, block: Tensor, merit: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Those with the most merit above 0: as a mask, and as the page's fields."""
        each, flat = block[0, 0].numel(), merit.flatten(1)
        best, places = flat.topk(self.count, dim=1, sorted=False)
        places = torch.where(best > 0, places, flat.shape[1]).sort(dim=1).values
        firsts = torch.arange(self._coder.parts + 1, device=block.device).expand(len(block), -1) * each
        numbers = torch.nn.functional.pad(block.flatten(1), (0, 1))
        chosen = torch.zeros_like(numbers, dtype=torch.bool).scatter_(1, places, True)[:, :-1].view(block.shape)
        bounds = torch.searchsorted(places, firsts)
        return chosen, {"bounds": bounds, "places": places % each, "outliers": numbers.gather(1, places)}

    def steps(self, part: int) -> list[Instruction]:
        page = self._coder.page
        operands = {"table": moved(page["bounds"], part), "source": page["places"], "scale": page["outliers"]}
        return [self._coder.step(Op.outliers, number=self.count, zero=NONE, **operands)] * bool(self.count)
