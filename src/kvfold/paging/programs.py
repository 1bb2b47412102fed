"""Coded pages: bytes, and for each head a short program that decodes them. docs/architecture.md has an example.

A program fills a *tile*, with a row for each channel and a column for each token. This module builds programs and runs
them in PyTorch; csrc/isa/coded.hpp runs the same ones.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.codec import saturate
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import MAX_WIDTH

NONE = -1
MOST_LEVELS = 16
PAGE, HEADER, BOOK = range(3)
"""Where an operand lies. A page and the header that its block shares hold 16-bit words, and the book float32."""


class Op(enum.IntEnum):
    codes = 0
    """Each row is `number` bits, from bit `first` on, of the 32-bit words [n, tokens] at `source`. A code stands for
    itself or for an entry of `table`, times the row's `scale` plus its `zero`."""
    halves = 1
    """The rows are the float16 at `source`."""
    scale_rows = 2
    scale_tokens = 3
    """Also adds to each row its entry of `table`, if there is one."""
    outliers = 4
    """Of `number` entries, those between the bounds at `table` set the places at `source` to the numbers at `scale`."""
    exact_tokens = 5
    """The `number` tokens listed at `table` are the vectors at `source`."""
    add_product = 6
    """Adds `table` [rows, number] times `source` [number, tokens]."""
    project = 7
    """The tile becomes `table` [rows, number] times its first `number` rows."""
    rotate = 8
    """The rotary embedding of `number` pairs, which are neighbours if `first`. `table` is [number, 2, tokens]."""


class Instruction(NamedTuple):
    op: Op
    row: int
    rows: int
    token: int
    tokens: int
    first: int = 0
    number: int = 0
    source: int = NONE
    table: int = NONE
    scale: int = NONE
    zero: int = NONE


def moved(operand: int, count: int) -> int:
    """Return the operand that lies `count` elements further on."""
    return operand if operand == NONE else operand + 4 * count


class Fields:
    """Lays out a page or a header."""

    def __init__(self, space: int) -> None:
        self._space, self._sizes = space, dict[str, int]()

    def add(self, name: str, halves: int) -> None:
        self._sizes[name] = halves + halves % 2

    def __getitem__(self, name: str) -> int:
        names = list(self._sizes)
        return 4 * sum(self._sizes[earlier] for earlier in names[: names.index(name)]) + self._space

    @property
    def nbytes(self) -> int:
        return 2 * sum(self._sizes.values())

    def fill(self, **tensors: Tensor) -> Tensor:
        """Pack tensors [pages, ...] into uint8 [pages, bytes]. Floats become float16, int64 int16, and int32 stays."""
        parts = []
        for name, size in self._sizes.items():
            tensor = tensors[name].flatten(1)
            tensor = saturate(tensor, torch.float16) if tensor.is_floating_point() else tensor
            tensor = (tensor.short() if tensor.dtype == torch.int64 else tensor).contiguous().view(torch.int16)
            assert 0 <= size - tensor.shape[1] <= 1, name
            parts.append(torch.nn.functional.pad(tensor, (0, size - tensor.shape[1])))
        return torch.cat(parts, dim=1).view(torch.uint8)


class Book:
    """The constants of some programs, each held once."""

    def __init__(self) -> None:
        self._parts: list[NDArray[np.float32]] = [np.zeros(0, np.float32)]
        self._places: dict[bytes, int] = {}
        self._size = 0

    def add(self, numbers: Tensor) -> int:
        flat = numbers.detach().float().cpu().contiguous().numpy().ravel()
        if (key := flat.tobytes()) not in self._places:
            self._places[key] = 4 * self._size + BOOK
            self._parts.append(np.pad(flat, (0, -len(flat) % MOST_LEVELS)))
            self._size += len(self._parts[-1])
        return self._places[key]

    def levels(self, levels: Tensor) -> int:
        """Add a table of levels. It is repeated, so that a kernel need not mask the bits above a code."""
        return self.add(levels.repeat(MOST_LEVELS // len(levels)))

    def numbers(self) -> NDArray[np.float32]:
        # PyTorch's memory begins on a cache line, and NumPy's need not.
        return torch.from_numpy(np.concatenate(self._parts)).clone().numpy()


def code_words(bits: int) -> int:
    """Return how many 32-bit words hold `bits` bits."""
    return -(-bits // 32)


def pack_codes(codes: Tensor, bits: int | Tensor) -> Tensor:
    """Pack codes [..., rows, tokens] into int32 [..., words, tokens]. Each row may have its own number of bits."""
    widths = torch.as_tensor(bits, device=codes.device).long().expand(codes.shape[-2])
    starts, count = widths.cumsum(0) - widths, code_words(int(widths.sum()))
    words = codes.new_zeros(*codes.shape[:-2], count + 1, codes.shape[-1], dtype=torch.int64)
    words.index_add_(-2, starts // 32, codes.long() << (starts % 32).unsqueeze(1))
    # What overflows a word belongs to the next.
    words[..., 1:, :] += words[..., :-1, :] >> 32
    return words[..., :count, :].to(torch.int32)


@dataclass(frozen=True)
class Programs:
    """The programs of one sequence's heads, in order. Every sequence has the same."""

    steps: NDArray[np.int32]
    heads: NDArray[np.int32]
    """[heads, 3]: each head's range [first, end) of `steps`, and where its part of a plain row begins."""
    book: NDArray[np.float32]
    row_width: int
    header_bytes: int

    @classmethod
    def of(
        cls, heads: Sequence[tuple[list[Instruction], int]], book: Book, row_width: int, header_bytes: int
    ) -> "Programs":
        ends = np.cumsum([len(steps) for steps, _ in heads])
        bounds = [(end - len(steps), end, column) for end, (steps, column) in zip(ends, heads, strict=True)]
        steps = np.array([step for program, _ in heads for step in program], np.int32)
        return cls(steps, np.array(bounds, np.int32), book.numbers(), row_width, header_bytes)

    def run(self, head: int, tokens: int, pages: Tensor, headers: Tensor | None, turns: Tensor | None) -> Tensor:
        """Decode one head's pages, given as bytes with their headers and turns, to [pages, channels, tokens]."""
        steps = [Instruction(*fields) for fields in self.steps[slice(*self.heads[head, :2])].tolist()]
        rows = min(max(step.row + step.rows for step in steps), MAX_WIDTH)
        machine = _Machine(pages, headers, torch.from_numpy(self.book).to(pages.device), turns, rows, tokens)
        for step in steps:
            view = machine.tile[:, step.row : step.row + step.rows, step.token : step.token + step.tokens]
            getattr(machine, Op(step.op).name)(step, view)
        return machine.tile


@dataclass(frozen=True)
class Coding:
    """What `PageSpans` over coded pages need in order to be decoded."""

    programs: Programs
    numbers: Indices
    """The index of each head's program."""
    headers: Indices
    """The header page of each entry of the page table. It is empty if the format has no headers."""
    turns: NDArray[np.float32]
    """[pages, 2, pairs]: the cosines and sines at the first position of each page of a head, or empty."""


class _Machine:
    """Runs instructions on a batch of pages. Each public method is the `Op` of its name."""

    def __init__(
        self, pages: Tensor, headers: Tensor | None, book: Tensor, turns: Tensor | None, rows: int, tokens: int
    ) -> None:
        self._spaces = [data.view(torch.float16) for data in (pages, pages if headers is None else headers)]
        self._spaces.append(book.expand(len(pages), -1))
        self._turns, self.tile = turns, book.new_zeros(len(pages), rows, tokens)

    def _raw(self, operand: int, *shape: int) -> Tensor:
        return torch.unflatten(self._spaces[operand & 3][:, operand >> 2 :][:, : int(np.prod(shape))], 1, shape)

    def _floats(self, operand: int, *shape: int) -> Tensor:
        return self._raw(operand, *shape).float()

    def _integers(self, operand: int, *shape: int) -> Tensor:
        return self._raw(operand, *shape).view(torch.int16).long() & 0xFFFF

    def _affine(self, step: Instruction, view: Tensor, *shape: int) -> None:
        if step.scale != NONE:
            view *= self._floats(step.scale, *shape)
        if step.zero != NONE:
            view += self._floats(step.zero, *shape)

    def codes(self, step: Instruction, view: Tensor) -> None:
        codes = torch.zeros_like(view, dtype=torch.int64)
        if step.number:
            halves = self._integers(step.source, code_words(step.first + step.rows * step.number), step.tokens, 2)
            words = torch.nn.functional.pad(halves[..., 0] | halves[..., 1] << 16, (0, 0, 0, 1))
            word, shift = (
                on_device(indices, view.device)
                for indices in np.divmod(step.first + step.number * np.arange(step.rows), 32)
            )
            codes = (words[:, word] | (words[:, word + 1] & 0xFF) << 32) >> shift.unsqueeze(1) & 2**step.number - 1
        view.copy_(codes if step.table == NONE else self._floats(step.table, MOST_LEVELS)[0][codes])
        self.scale_rows(step, view)

    def halves(self, step: Instruction, view: Tensor) -> None:
        view.copy_(self._floats(step.source, step.rows, step.tokens))

    def scale_rows(self, step: Instruction, view: Tensor) -> None:
        self._affine(step, view, step.rows, 1)

    def scale_tokens(self, step: Instruction, view: Tensor) -> None:
        self._affine(step, view, 1, step.tokens)
        if step.table != NONE:
            view += self._floats(step.table, step.rows, 1)

    def outliers(self, step: Instruction, view: Tensor) -> None:
        bounds, places = self._integers(step.table, 2), self._integers(step.source, step.number)
        entries = torch.arange(step.number, device=view.device)
        is_used = (entries >= bounds[:, :1]) & (entries < bounds[:, 1:]) & (places < view[0].numel())
        numbers = self._floats(step.scale, step.number)[is_used]
        view[is_used.nonzero()[:, 0], places[is_used] // step.tokens, places[is_used] % step.tokens] = numbers

    def exact_tokens(self, step: Instruction, view: Tensor) -> None:
        is_used = (tokens := self._integers(step.table, step.number)) < step.tokens
        view[is_used.nonzero()[:, 0], :, tokens[is_used]] = self._floats(step.source, step.number, step.rows)[is_used]

    def add_product(self, step: Instruction, view: Tensor) -> None:
        view += self._floats(step.table, step.rows, step.number) @ self._floats(step.source, step.number, step.tokens)

    def project(self, step: Instruction, view: Tensor) -> None:
        view.copy_(self._floats(step.table, step.rows, step.number)[0] @ self.tile[:, : step.number])

    def rotate(self, step: Instruction, view: Tensor) -> None:
        assert self._turns is not None
        pairs = step.number
        x, y = (
            (view[:, 0 : 2 * pairs : 2], view[:, 1 : 2 * pairs : 2]) if step.first else view[:, : 2 * pairs].chunk(2, 1)
        )
        within, start = self._floats(step.table, pairs, 2, step.tokens).unbind(2), self._turns.unsqueeze(-1).unbind(1)
        turned = torch.complex(x, y) * torch.complex(*within) * torch.complex(*start)
        x.copy_(turned.real)
        y.copy_(turned.imag)
