"""Keeps a summary of each full page of keys on the model's device."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from kvfold.paging.indexing import Indices, Mask, on_device, ranges
from kvfold.paging.layout import Layouts, Selection
from kvfold.paging.page_table import PageTable
from kvfold.paging.pool import Pool
from kvfold.paging.sizes import record_bytes, summary_layout
from kvfold.paging.summaries import Summaries, summarise

_TOKENS_SUMMARISED_AT_ONCE = 8192


class PageIndex:
    """The summaries have a page table of their own, in which one "token" stands for a page of keys."""

    def __init__(self, pool: Pool, rule: Selection, layouts: Layouts, selects: Mask, *, query_heads: int) -> None:
        """`selects` says which heads have summaries at all."""
        self._rule, self.selects, self._keys = rule, selects, layouts[0].body
        self.page_table = PageTable(pool, summary_layout(rule, layouts), len(selects))
        self._scores_of_page = rule.score_bytes(self._keys, query_heads)
        slots = rule.top if rule.reuse else 0
        self.kept_tokens = np.full((len(selects), slots), -1, np.int32)
        self.kept_records = np.empty((len(selects), slots, record_bytes(layouts)), np.uint8)

    @property
    def nbytes(self) -> int:
        return self.page_table.nbytes + self._working_bytes(int((self.page_table.length - self.page_table.start).max()))

    def _working_bytes(self, pages: int) -> int:
        return pages * self._scores_of_page + self.kept_tokens.nbytes + self.kept_records.nbytes

    def most_bytes(self, tokens: int, longest: int, spare_pages: int) -> int:
        mean, most = (-(-count // self._keys.tokens) for count in (tokens, longest))
        return self.page_table.most_bytes(mean, most, spare_pages) + self._working_bytes(most + spare_pages)

    def bytes_after(self, keys: PageTable, added: Indices, start: Indices | None) -> int:
        """Return what `nbytes` would be after an append to all heads."""
        heads = np.arange(len(added))
        first, full = self._pages(keys, heads, added, start)
        summary_bytes = self.page_table.bytes_after(heads, full - self.page_table.length, first)
        return summary_bytes + self._working_bytes(int((full - first).max()))

    def select(self, heads: Indices) -> Self:
        selected = copy.copy(self)
        selected.page_table, selected.selects = self.page_table.select(heads), self.selects[heads]
        selected.kept_tokens, selected.kept_records = self.kept_tokens[heads], self.kept_records[heads]
        return selected

    def join(self, others: Sequence[Self]) -> Self:
        joined = copy.copy(self)
        joined.page_table = self.page_table.join([other.page_table for other in others])
        for name in ("selects", "kept_tokens", "kept_records"):
            setattr(joined, name, np.concatenate([getattr(index, name) for index in (self, *others)]))
        return joined

    def _pages(
        self, keys: PageTable, heads: Indices, added: Indices | None = None, start: Indices | None = None
    ) -> tuple[Indices, Indices]:
        """Return each head's range [first, end) of the pages that get a summary."""
        full = keys.body_tokens(heads, added) // self._keys.tokens * self.selects[heads]
        return np.minimum(keys.first_page(heads, start), full), full

    def update(self, keys: PageTable, heads: Indices) -> None:
        """Summarise the heads' new full pages, and drop the summaries that have left the sliding window."""
        page_table, tokens = self.page_table, self._keys.tokens
        first, full = self._pages(keys, heads)
        done = page_table.length[heads]
        if (full == done).all() and (first == page_table.start[heads]).all():
            return
        owners, pages = ranges(done, full)
        rows = torch.empty(len(pages), page_table.layout.body.width, dtype=torch.int32, device=page_table.pool.device)
        present = np.flatnonzero(pages >= first[owners])  # the others slid out before they were ever stored
        for begin in range(0, len(present), step := _TOKENS_SUMMARISED_AT_ONCE // tokens):
            which = present[begin : begin + step]
            page_heads = heads[owners[which]]
            decoded = keys.read_pages(page_heads, pages[which] - keys.first_page(page_heads))
            rows[on_device(which, rows.device)] = summarise(decoded, self._rule)
        page_table.append(heads, full - done, rows, first)

    def forget(self, heads: Indices, intact: Indices) -> None:
        """Drop the summaries of all but the heads' first `intact` body tokens."""
        page_table = self.page_table
        length = np.minimum(page_table.length[heads], intact // self._keys.tokens)
        page_table.start[heads] = np.minimum(page_table.start[heads], length)
        page_table.truncate(heads, length)
        self.kept_tokens[heads] = -1

    def summaries(self, keys: PageTable) -> Summaries:
        page_table, tokens = self.page_table, self._keys.tokens
        # A crop can leave recent tokens in a page that has a summary.
        end = np.minimum(page_table.length, (keys.length - self._rule.recent - keys.sinks) // tokens)
        pages = np.maximum(end - page_table.start, 0)
        covered = np.stack([keys.sinks + page_table.start * tokens - keys.start, pages, keys.start], axis=1)
        return Summaries(
            page_table.pool,
            self._rule,
            self._keys,
            np.ascontiguousarray(page_table.body_table),
            covered.astype(np.int32),
            int(pages.max()) * self._scores_of_page,
            self.kept_tokens,
            self.kept_records,
            page_table.mirror,
        )
