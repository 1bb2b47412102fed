"""Page tables and group caches whose body is coded pages. They support neither sliding windows nor eviction."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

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
from kvfold.paging.programs import Book, Coding, Fields, Instruction, Programs
from kvfold.paging.spans import PageSpans
from kvfold.utils.errors import InputError

if TYPE_CHECKING:
    from kvfold.paging.budget import TokenBudget

_NO_TURNS = np.zeros((0, 2, 0), np.float32)
_NO_HEADERS: Indices = np.zeros(0, np.int32)

Ranking = Callable[[Tensor, Queries, int], Tensor]
"""Takes a block's keys, one head's queries and the block's first position. Returns the order to store its tokens in."""


class PageCodec(Protocol):
    """What a page table needs of a format's codec. A stored row has `parts` vectors of `head_dim` side by side."""

    parts: int
    head_dim: int
    header: Fields
    largest: float
    """The largest magnitude that it can encode."""
    frequencies: tuple[float, ...]
    """Of the rotary embedding that its program applies, or empty."""

    def encode_rows(self, rows: Tensor, positions: Indices) -> tuple[Tensor, Tensor | None]:
        """Return the bytes of the pages that these rows fill, and of their header if they have one."""

    def program(self, part: int, book: Book) -> list[Instruction]: ...


@dataclass(frozen=True, eq=False)
class Side:
    """How the keys, or the values, of one sequence are coded in a group of layers."""

    layout: Layout
    codecs: Sequence[PageCodec]
    """One for each stored head."""
    sources: Indices
    """For each head that attention reads, the index of the stored head that holds it."""
    parts: Indices
    """For each head that attention reads, which part of the stored head's row it is."""

    @functools.cached_property
    def programs(self) -> Programs:
        book, first = Book(), self.codecs[0]
        codecs = (self.codecs[source] for source in self.sources.tolist())
        heads = [
            (codec.program(part, book), part * codec.head_dim)
            for codec, part in zip(codecs, self.parts.tolist(), strict=True)
        ]
        return Programs.of(heads, book, first.parts * first.head_dim, first.header.nbytes)

    def turns(self, pages: int) -> NDArray[np.float32]:
        """Return the cosines and sines of the rotary angles at the first position of at least `pages` pages."""
        if not (frequencies := self.codecs[0].frequencies):
            return _NO_TURNS
        return _turns(frequencies, self.layout.sinks, self.layout.body.tokens, 1 << pages.bit_length())


@functools.lru_cache(maxsize=8)
def _turns(frequencies: tuple[float, ...], first: int, step: int, pages: int) -> NDArray[np.float32]:
    angles = np.outer(first + step * np.arange(pages), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


class CodedPageTable(PageTable):
    """The pages of one append form a block. If a block has a header page, `headers` lists it once per page."""

    def __init__(self, pool: Pool, side: Side, heads: int) -> None:
        super().__init__(pool, side.layout, heads)
        self.side, size = side, side.codecs[0].header.nbytes
        self.headers = PageTable(pool, Layout(PageFormat.plain("int32", 1, size // 4)), heads) if size else None
        self.orders: dict[int, Tensor] = {}
        """By head, the order in which the next block's tokens are stored."""

    def _like(self) -> Self:
        return type(self)(self.pool, self.side, 0)

    def select(self, heads: Indices) -> Self:
        selected = super().select(heads)
        selected.headers = self.headers and self.headers.select(heads)
        return selected

    def join(self, others: Sequence[Self]) -> Self:
        joined = super().join(others)
        joined.headers = self.headers and self.headers.join([other.headers for other in others if other.headers])
        return joined

    def _write_body(self, heads: Indices, indices: Indices, tokens: Tensor) -> None:
        pages, size = self._in_body(heads, indices)[0], self.layout.body.tokens
        for head, first, count in zip(*(array.tolist() for array in np.unique(heads, True, False, True)), strict=True):
            codec, block = self.side.codecs[head % len(self.side.codecs)], tokens[first : first + count].float()
            block = block[self.orders.pop(head)] if head in self.orders else block
            encoded, header = codec.encode_rows(block, indices[first : first + count])
            self.pool.write_pages(pages[first : first + count : size], encoded.cpu().numpy())
            if self.headers and header is not None:
                self.headers.repeat_page(head, count // size, header.cpu().numpy())

    def _cut_body(self, heads: Indices, packed: Indices) -> None:
        super()._cut_body(heads, packed)
        if self.headers:
            self.headers.truncate(heads, self.body_tokens(heads) // self.layout.body.tokens)

    def header_bytes_after(self, heads: Indices, counts: Indices) -> int:
        """Return an upper bound on the headers' bytes after `counts[i]` tokens are appended to head `heads[i]`."""
        if not self.headers:
            return 0
        pages, held = self.body_tokens(heads, counts) // self.layout.body.tokens, self.headers.length[heads]
        columns = max(int(pages.max()) - self.headers.body_table.shape[1], 0)
        added = np.count_nonzero(pages > held) * self.headers.layout.body.nbytes
        return int(self.headers.nbytes + added + columns * len(self.table) * self.table.itemsize)

    def attended(self) -> PageSpans:
        """Return the spans of each head that attention reads. Heads within one stored head list the same pages."""
        spans, side = self.page_spans(), self.side
        sequences = len(self.table) // len(side.codecs)
        heads = (np.arange(sequences)[:, None] * len(side.codecs) + side.sources).ravel()
        headers = _NO_HEADERS
        if self.headers:
            headers = np.full_like(self.table, NO_PAGE)
            shared = min(headers.shape[1], self.headers.table.shape[1])
            headers[:, :shared] = self.headers.table[:, :shared]
        program_ids = np.arange(len(heads)) % len(side.sources)
        coding = Coding(side.programs, program_ids, headers.ravel(), side.turns(self.table.shape[1]))
        return PageSpans(self.pool, spans.pages, spans.spans[heads], side.codecs[0].head_dim, coding)

    def read(self, heads: Indices, indices: Indices) -> Tensor:
        side, spans = self.side, self.attended()
        readers = np.lexsort((side.parts, side.sources)).reshape(len(side.codecs), -1)
        sequences, stored_heads = np.divmod(heads, len(side.codecs))
        parts = (sequences[:, None] * len(side.sources) + readers[stored_heads]).T
        return torch.cat([spans.read(part, indices) for part in parts], dim=1)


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
        """`attended` is how many layers and KV heads attention sees, which may differ from how many are stored."""
        layouts = sides[0].layout, sides[1].layout
        super().__init__(pool, layouts, sequences=sequences, layers=layers, kv_heads=len(sides[0].codecs) // layers)
        self.keys, self.values = (CodedPageTable(pool, side, len(self.evicted)) for side in sides)
        self._attended, self.ranking = attended, ranking

    @property
    def _headers(self) -> list[PageTable]:
        return [page_table.headers for page_table in (self.keys, self.values) if page_table.headers]

    @property
    def page_tables(self) -> list[PageTable]:
        return super().page_tables + self._headers

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(headers.nbytes for headers in self._headers)

    def bytes_after(self, heads: Indices, counts: Indices, least: Indices) -> int:
        headers = sum(page_table.header_bytes_after(heads, counts) for page_table in (self.keys, self.values))
        return super().bytes_after(heads, counts, least) + headers

    def max_overhead_bytes(self, tokens: int, longest: int) -> int:
        mean, most = (count // self.keys.layout.body.tokens for count in (tokens, longest))
        return super().max_overhead_bytes(tokens, longest) + sum(
            headers.most_bytes(mean, most, 0) for headers in self._headers
        )

    def plan(self, sequences: Indices) -> AttentionMetadata:
        return AttentionMetadata(
            self.keys.attended(), self.values.attended(), sequences.astype(np.int32), *self._attended
        )

    def absorb(self, new: NewKV, queries: Queries | None, budget: "TokenBudget") -> None:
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
        super().absorb(new, queries, budget)

    def can_rewind(self, counts: Indices) -> bool:
        """A ranked block has lost its tokens' order, so a rewind cannot reach into it."""
        keys = self.keys
        spares_body = (keys.packed == keys.sinks) | (keys.length - counts >= keys.packed)
        return bool(not self.ranking or spares_body.all()) and super().can_rewind(counts)

    def keep(self, heads: Indices, counts: Indices, indices: Indices, new: NewKV | None = None) -> None:
        raise InputError(
            "This format codes whole pages, so a mask cannot hide stored tokens from among them. Use q4 for that."
        )
