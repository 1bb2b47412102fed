"""Streams and heads whose body is coded pages. They never slide, and are never evicted from."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import Layout, PageFormat
from kvfold.paging.metadata import AttentionMetadata, Queries
from kvfold.paging.page_table import PageTable
from kvfold.paging.pool import NO_PAGE, Pool
from kvfold.paging.programs import Book, Coding, Programs
from kvfold.paging.spans import PageSpans
from kvfold.utils.errors import InputError

if TYPE_CHECKING:
    from kvfold.methods.quant.coders.base import Coder
    from kvfold.paging.budget import TokenBudget

_NO_TURNS = np.zeros((0, 2, 0), np.float32)
_NO_HEADERS: Indices = np.zeros(0, np.int32)

Ranking = Callable[[Tensor, Queries, int], Tensor]
"""From a block's keys, one head's queries and the block's first position, the order in which to store its tokens."""


@dataclass(frozen=True, eq=False)
class Side:
    """The keys or the values of one sequence, in layers that are alike."""

    layout: Layout
    coders: list["Coder"]
    """One for each stored head."""
    sources: Indices
    """For each head that attention reads, the stored one that holds it."""
    parts: Indices

    @functools.cached_property
    def programs(self) -> Programs:
        book, first = Book(), self.coders[0]
        coders = (self.coders[source] for source in self.sources.tolist())
        heads = [
            (coder.program(part, book), part * coder.width)
            for coder, part in zip(coders, self.parts.tolist(), strict=True)
        ]
        return Programs.of(heads, book, first.parts * first.width, first.header.nbytes)

    def turns(self, pages: int) -> NDArray[np.float32]:
        rotary = self.coders[0].rotary
        if not rotary:
            return _NO_TURNS
        return _turns(
            tuple(rotary.frequencies.tolist()), self.layout.sinks, self.layout.body.tokens, 1 << pages.bit_length()
        )


@functools.lru_cache(maxsize=8)
def _turns(frequencies: tuple[float, ...], first: int, step: int, pages: int) -> NDArray[np.float32]:
    angles = np.outer(first + step * np.arange(pages), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


class CodedPageTable(PageTable):
    """The pages of one append are a block. If they have a header, `headers` lists it once for each of them."""

    def __init__(self, pool: Pool, side: Side, heads: int) -> None:
        super().__init__(pool, side.layout, heads)
        self.side, size = side, side.coders[0].header.nbytes
        self.headers = PageTable(pool, Layout(PageFormat.plain("int32", 1, size // 4)), heads) if size else None
        self.orders: dict[int, Tensor] = {}
        """By head, for the next block."""

    def _like(self) -> Self:
        return type(self)(self.pool, self.side, 0)

    def select(self, heads: Indices) -> Self:
        other = super().select(heads)
        other.headers = self.headers and self.headers.select(heads)
        return other

    def join(self, others: Sequence[Self]) -> Self:
        joined = super().join(others)
        joined.headers = self.headers and self.headers.join([own.headers for own in others if own.headers])
        return joined

    def _write_body(self, heads: Indices, indices: Indices, tokens: Tensor) -> None:
        pages, size = self._in_body(heads, indices)[0], self.layout.body.tokens
        for head, first, count in zip(*(own.tolist() for own in np.unique(heads, True, False, True)), strict=True):
            coder, block = self.side.coders[head % len(self.side.coders)], tokens[first : first + count].float()
            block = block[self.orders.pop(head)] if head in self.orders else block
            block = block.view(count, coder.parts, -1).transpose(0, 1)
            if coder.rotary:
                block = coder.rotary.unrotate(block, torch.from_numpy(indices[first : first + count]))
            coded = coder.encode(block.unflatten(1, (-1, size)).permute(1, 0, 3, 2).contiguous())
            self.pool.write_pages(pages[first : first + count : size], coded.pages.cpu().numpy())
            if self.headers and coded.header is not None:
                self.headers.repeat_page(head, count // size, coded.header.cpu().numpy())

    def _cut_body(self, heads: Indices, packed: Indices) -> None:
        super()._cut_body(heads, packed)
        if self.headers:
            self.headers.truncate(heads, self.body_tokens(heads) // self.layout.body.tokens)

    def header_bytes_after(self, heads: Indices, counts: Indices) -> int:
        """An upper bound."""
        if not self.headers:
            return 0
        pages, held = self.body_tokens(heads, counts) // self.layout.body.tokens, self.headers.length[heads]
        columns = max(int(pages.max()) - self.headers.body_table.shape[1], 0)
        added = np.count_nonzero(pages > held) * self.headers.layout.body.nbytes
        return int(self.headers.nbytes + added + columns * len(self.table) * self.table.itemsize)

    def attended(self) -> PageSpans:
        """With a head for each that attention reads. Those of one stored head list the same pages."""
        tables, side = self.tables(), self.side
        sequences = len(self.table) // len(side.coders)
        heads = (np.arange(sequences)[:, None] * len(side.coders) + side.sources).ravel()
        headers = _NO_HEADERS
        if self.headers:
            headers = np.full_like(self.table, NO_PAGE)
            shared = min(headers.shape[1], self.headers.table.shape[1])
            headers[:, :shared] = self.headers.table[:, :shared]
        numbers = np.arange(len(heads)) % len(side.sources)
        coding = Coding(side.programs, numbers, headers.ravel(), side.turns(self.table.shape[1]))
        return PageSpans(self.pool, tables.pages, tables.spans[heads], side.coders[0].width, coding)

    def read(self, heads: Indices, indices: Indices) -> Tensor:
        side, tables = self.side, self.attended()
        readers = np.lexsort((side.parts, side.sources)).reshape(len(side.coders), -1)
        sequences, own = np.divmod(heads, len(side.coders))
        parts = (sequences[:, None] * len(side.sources) + readers[own]).T
        return torch.cat([tables.read(part, indices) for part in parts], dim=1)


class CodedGroupCache(GroupCache):
    keys: CodedPageTable
    values: CodedPageTable
    appends_plainly = False

    def __init__(
        self,
        pool: Pool,
        sides: tuple[Side, Side],
        *,
        sequences: int,
        layers: int,
        attended: tuple[int, int],
        ranking: Ranking | None,
    ) -> None:
        """`attended` is the layers and the KV heads that attention reads from these."""
        layouts = sides[0].layout, sides[1].layout
        super().__init__(pool, layouts, sequences=sequences, layers=layers, kv_heads=len(sides[0].coders) // layers)
        self.keys, self.values = (CodedPageTable(pool, side, len(self.evicted)) for side in sides)
        self._attended, self.ranking = attended, ranking

    @property
    def _headers(self) -> list[PageTable]:
        return [side.headers for side in (self.keys, self.values) if side.headers]

    @property
    def streams(self) -> list[PageTable]:
        return super().streams + self._headers

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(own.nbytes for own in self._headers)

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        headers = sum(side.header_bytes_after(heads, counts) for side in (self.keys, self.values))
        return super().bytes_after(heads, counts, least) + headers

    def most_beside_pages(self, tokens: int, longest: int) -> int:
        mean, most = (own // self.keys.layout.body.tokens for own in (tokens, longest))
        return super().most_beside_pages(tokens, longest) + sum(own.most_bytes(mean, most, 0) for own in self._headers)

    def plan(self, sequences: Indices) -> AttentionMetadata:
        return AttentionMetadata(
            self.keys.attended(), self.values.attended(), sequences.astype(np.int32), *self._attended
        )

    def absorb(self, new: NewKV, queries: Queries | None, quota: "TokenBudget") -> None:
        if self.ranking and queries:
            due = self.keys.body_tokens(new.heads, new.counts) - self.keys.body_tokens(new.heads)
            for index in np.flatnonzero(due).tolist():
                head, first = int(new.heads[index]), int(new.firsts[index])
                indices = np.arange(self.keys.packed[head], self.keys.length[head])
                waiting = (
                    [self.keys.read_residual(np.full_like(indices, head), indices).float()] if len(indices) else []
                )
                sinks = max(int(self.keys.packed[head] - self.keys.length[head]), 0)
                keys = torch.cat([*waiting, new.keys[first + sinks : first + new.counts[index]].float()])[: due[index]]
                order = self.ranking(keys, queries.select(np.array([index])), int(self.keys.packed[head]))
                self.keys.orders[head] = self.values.orders[head] = order
        super().absorb(new, queries, quota)

    def can_rewind(self, counts: Indices) -> bool:
        """The tokens of a ranked block have no order left."""
        keys = self.keys
        spares_body = (keys.packed == keys.sinks) | (keys.length - counts >= keys.packed)
        return bool(not self.ranking or spares_body.all()) and super().can_rewind(counts)

    def keep(self, heads: Indices, counts: Indices, indices: Indices, new: NewKV | None = None) -> None:
        raise InputError(
            "This format codes whole pages, so a mask cannot hide stored tokens from among them. Use q4 for that."
        )
