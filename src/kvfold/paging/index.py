"""Keeps a summary of each full page of keys in the model's memory."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from kvfold.paging.indexing import Indices, Mask, on_device, ranges
from kvfold.paging.layout import Layout, Layouts, Selection
from kvfold.paging.page_table import PageTable
from kvfold.paging.pool import Pool
from kvfold.paging.summaries import Summaries, summarise

_TOKENS_SUMMARISED_AT_ONCE = 8192


class PageIndex:
    """The summaries are a stream of their own, in which a "token" stands for a page of keys."""

    def __init__(self, pool: Pool, rule: Selection, layouts: Layouts, selects: Mask, *, query_heads: int) -> None:
        """`selects` says which heads have summaries at all."""
        self._rule, self._selects, self._keys = rule, selects, layouts[0].body
        self.stream = PageTable(pool, Layout(rule.page(self._keys)), len(selects))
        self._scores_of_page = rule.score_bytes(self._keys, query_heads)
        slots = rule.top if rule.reuse else 0
        record = sum(layout.body.nbytes for layout in layouts) // self._keys.tokens
        self._kept_tokens = np.full((len(selects), slots), -1, np.int32)
        self._kept_records = np.empty((len(selects), slots, record), np.uint8)

    @property
    def nbytes(self) -> int:
        return self.stream.nbytes + self._working_bytes(int((self.stream.length - self.stream.start).max()))

    def _working_bytes(self, pages: int) -> int:
        return pages * self._scores_of_page + self._kept_tokens.nbytes + self._kept_records.nbytes

    def most_bytes(self, tokens: int, longest: int, spare_pages: int) -> int:
        mean, most = (-(-count // self._keys.tokens) for count in (tokens, longest))
        return self.stream.most_bytes(mean, most, spare_pages) + self._working_bytes(most + spare_pages)

    def bytes_after(self, keys: PageTable, added: Indices, start: Indices | None) -> int:
        """What `nbytes` would be after an append to all heads."""
        heads = np.arange(len(added))
        first, full = self._pages(keys, heads, added, start)
        stream = self.stream.bytes_after(heads, full - self.stream.length, first)
        return stream + self._working_bytes(int((full - first).max()))

    def select(self, heads: Indices) -> Self:
        other = copy.copy(self)
        other.stream, other._selects = self.stream.select(heads), self._selects[heads]
        other._kept_tokens, other._kept_records = self._kept_tokens[heads], self._kept_records[heads]
        return other

    def join(self, others: Sequence[Self]) -> Self:
        joined = copy.copy(self)
        joined.stream = self.stream.join([other.stream for other in others])
        for name in ("_selects", "_kept_tokens", "_kept_records"):
            setattr(joined, name, np.concatenate([getattr(index, name) for index in (self, *others)]))
        return joined

    def _pages(
        self, keys: PageTable, heads: Indices, added: Indices | None = None, start: Indices | None = None
    ) -> tuple[Indices, Indices]:
        """The first and the end of the pages that get a summary."""
        full = keys.body_tokens(heads, added) // self._keys.tokens * self._selects[heads]
        return np.minimum(keys.first_page(heads, start), full), full

    def update(self, keys: PageTable, heads: Indices) -> None:
        stream, tokens = self.stream, self._keys.tokens
        first, full = self._pages(keys, heads)
        done = stream.length[heads]
        if (full == done).all() and (first == stream.start[heads]).all():
            return
        owners, pages = ranges(done, full)
        rows = torch.empty(len(pages), stream.layout.body.width, dtype=torch.int32, device=stream.pool.device)
        present = np.flatnonzero(pages >= first[owners])  # the others slid out before they were ever stored
        for begin in range(0, len(present), step := _TOKENS_SUMMARISED_AT_ONCE // tokens):
            which = present[begin : begin + step]
            own = heads[owners[which]]
            decoded = keys.read_pages(own, pages[which] - keys.first_page(own))
            rows[on_device(which, rows.device)] = summarise(decoded, self._rule)
        stream.append(heads, full - done, rows, first)

    def forget(self, heads: Indices, intact: Indices) -> None:
        """Drops what it knows of all but the heads' first `intact` body tokens."""
        stream = self.stream
        length = np.minimum(stream.length[heads], intact // self._keys.tokens)
        stream.start[heads] = np.minimum(stream.start[heads], length)
        stream.truncate(heads, length)
        self._kept_tokens[heads] = -1

    def summaries(self, keys: PageTable) -> Summaries:
        stream, tokens = self.stream, self._keys.tokens
        # A crop can leave recent tokens in a page that has a summary.
        end = np.minimum(stream.length, (keys.length - self._rule.recent - keys.sinks) // tokens)
        pages = np.maximum(end - stream.start, 0)
        covered = np.stack([keys.sinks + stream.start * tokens - keys.start, pages, keys.start], axis=1)
        return Summaries(
            stream.pool,
            self._rule,
            self._keys,
            np.ascontiguousarray(stream.body_table),
            covered.astype(np.int32),
            int(pages.max()) * self._scores_of_page,
            self._kept_tokens,
            self._kept_records,
            stream.mirror,
        )
