"""Page tables for the keys, or the values, of many heads, and the operations that change them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging import codec
from kvfold.paging.addresses import Mirror
from kvfold.paging.indexing import Indices, on_device, ranges, stacked
from kvfold.paging.layout import Layout, PageFormat
from kvfold.paging.pool import NO_PAGE, Pool
from kvfold.paging.sizes import most_head_bytes
from kvfold.paging.spans import BODY_SPAN, COUNT, ENTRY, FIRST, FRAME, RESIDUAL_SPAN, PageSpans

RESIDUAL_PAGE, FRAME_PAGE, BODY = range(3)
"""The columns of a page table. The body's pages are listed from column `BODY` on."""


@dataclass(frozen=True)
class Growth:
    """The counters that each head of an append will have afterwards. Tokens [pack_from, packed) get packed."""

    heads: Indices
    start: Indices
    length: Indices
    pack_from: Indices
    packed: Indices
    first_page: Indices


@dataclass
class AppendCursor:
    """Where each head's next token goes: the fast path of a decode step.

    Most steps only add one row to a page that each head holds alone. For `steps_left` more steps, nothing has to be
    allocated, copied or packed.
    """

    page: PageFormat
    pages: Indices
    rows: Indices
    steps_left: int
    page_spans: PageSpans
    """The spans that attention reads. `advance` keeps them up to date."""
    span_growth: Indices
    """What one more token adds to those spans."""

    def advance(self) -> None:
        self.rows += 1
        self.page_spans.spans[...] += self.span_growth
        self.steps_left -= 1


class PageTable:
    """A page table and counters for each of many heads. Each head numbers its tokens from 0:

        0       sinks          packed            length
        | sinks | body pages   | residual buffer |

    The sinks and the residual buffer, which is circular, share one unquantised page. Tokens before `start` have left
    the sliding window; the table lists body pages from the one that holds `start`. A page that is offloaded or shared
    is copied before it is written. Unless they say otherwise, methods take distinct head ids, and rows of tokens that
    are ordered by head.
    """

    start: Indices
    sinks: Indices
    packed: Indices
    length: Indices

    def __init__(self, pool: Pool, layout: Layout, heads: int) -> None:
        self.pool = pool
        self.layout = layout
        self._set_table(np.full((heads, BODY), NO_PAGE, np.int32))
        self._set_counters(np.zeros((4, heads), np.int64))
        self.sinks[:] = self.packed[:] = layout.sinks

    def __del__(self) -> None:
        self._release(self.table)

    def _set_table(self, table: Indices) -> None:
        self.table = table
        self._forget_table()

    def _forget_table(self) -> None:
        self._page_bytes: int | None = None
        self._mirror: Mirror | None = None
        self.forget_cursor()

    def forget_cursor(self) -> None:
        """Drop the cached cursor. Call this whenever the pages may have become shared."""
        self._cursor: AppendCursor | None = None
        self._counters_at_cursor = b""

    @property
    def mirror(self) -> Mirror:
        self._mirror = self._mirror or Mirror(self.pool, self.layout, self.table.reshape(-1))
        return self._mirror

    def _set_counters(self, counters: Indices) -> None:
        self.counters = counters
        self.start, self.sinks, self.packed, self.length = counters

    def _release(self, pages: Indices) -> None:
        self.pool.release(pages[pages >= 0])

    @property
    def pages(self) -> Indices:
        return self.table[self.table >= 0]

    @property
    def page_bytes(self) -> int:
        if self._page_bytes is None:
            self._page_bytes = self.pool.measure(self.pages)
        return self._page_bytes

    @property
    def nbytes(self) -> int:
        return self.page_bytes + self.table.nbytes + self.counters.nbytes

    @property
    def open_pages(self) -> Indices:
        """The pages that an append writes to: residual buffers, and part-filled body pages."""
        heads = np.flatnonzero((self.packed - self.sinks) % self.layout.body.tokens)
        pages = np.append(self.table[:, RESIDUAL_PAGE], self._in_body(heads, self.packed[heads] - 1)[0])
        return pages[pages >= 0]

    @property
    def offloaded_bytes(self) -> int:
        return self.pool.measure(self.pages, offloaded=True) if self.pool.offload_segments else 0

    @property
    def body_table(self) -> Indices:
        """[heads, columns]: each head's body pages, from `first_page` on."""
        return self.table[:, BODY:]

    @property
    def frame_pages(self) -> Indices:
        return self.table[:, FRAME_PAGE]

    def new_pages(self, heads: Indices, columns: Indices) -> Indices:
        """Allocate pages for these empty cells of the `body_table`, and return their ids. Nothing is written."""
        self.table = _widened(self.table, BODY + columns)
        self._copy_on_write(heads, BODY + columns, self.layout.body)
        return self.body_table[heads, columns]

    def repeat_page(self, head: int, count: int, data: NDArray[np.uint8]) -> None:
        """Append one new page to a head `count` times. The layout must have one token in a page."""
        page, columns = self.pool.allocate(self.layout.body, 1), BODY + self.length[head] + np.arange(count)
        self.pool.write_pages(page, data)
        self.pool.share(page.repeat(count - 1))
        self._set_table(_widened(self.table, columns))
        self.table[head, columns] = page
        self.packed[head] = self.length[head] = self.length[head] + count

    def replace_pages(self, heads: Indices, columns: Indices, pages: Indices) -> None:
        """Put copies in these cells of the `body_table`, taking over the caller's reference to each."""
        old = self.body_table[heads, columns]
        self.body_table[heads, columns] = pages
        self._forget_table()
        self._release(old)

    def bring_back(self, heads: Indices, columns: Indices) -> None:
        """Copy these offloaded cells of the `body_table` back into the pool's memory."""
        self._copy_on_write(heads, BODY + columns, self.layout.body)

    def body_tokens(self, heads: Indices, added: Indices | None = None) -> Indices:
        """Return how many tokens have entered each head's body, or will have after `added` more are appended."""
        packed = self.packed[heads] if added is None else self._plan_growth(heads, added, None).packed
        return packed - self.sinks[heads]

    def select(self, heads: Indices) -> Self:
        """Return a new table that shares the pages of these heads, which may repeat."""
        self.forget_cursor()
        return self._like().share_from(_trimmed(self.table[heads]), self.counters[:, heads])

    def join(self, others: Sequence[Self]) -> Self:
        """Return a new table that shares the pages of this one's heads and then of `others`, from the same pool."""
        page_tables = [self, *others]
        for page_table in page_tables:
            page_table.forget_cursor()
        table = stacked([page_table.table for page_table in page_tables], NO_PAGE)
        return self._like().share_from(table, np.hstack([page_table.counters for page_table in page_tables]))

    def _like(self) -> Self:
        return type(self)(self.pool, self.layout, 0)

    def share_from(self, table: Indices, counters: Indices) -> Self:
        """Fill an empty instance with these heads, add a reference to each of their pages, and return it."""
        self.pool.share(table[table >= 0])
        self._set_table(table)
        self._set_counters(counters)
        return self

    def page_spans(self) -> PageSpans:
        """Return four spans per head from `start` on: sinks, body, and residual buffer before and after it wraps."""
        layout, (heads, columns) = self.layout, self.table.shape
        spans = np.zeros((heads, 4, 4), np.int32)
        spans[:, :, ENTRY] = np.arange(0, heads * columns, columns)[:, None]
        spans[:, :, FRAME] = NO_PAGE
        sinks, body, residual, wrapped = spans.transpose(1, 2, 0)
        body_start = np.maximum(self.start, self.sinks)
        body[ENTRY] += BODY
        body[FIRST] = (body_start - self.sinks) % layout.body.tokens
        body[COUNT] = np.maximum(self.packed - body_start, 0)
        body[FRAME] = self.table[:, FRAME_PAGE]
        if layout.residual:
            sinks[FIRST] = self.start
            sinks[COUNT] = np.maximum(np.minimum(self.sinks, self.length) - self.start, 0)
            residual_start = np.maximum(self.start, self.packed)
            waiting = np.maximum(self.length - residual_start, 0)
            residual[FIRST] = layout.sinks + (residual_start - self.sinks) % layout.residual
            residual[COUNT] = np.minimum(waiting, layout.residual_page.tokens - residual[FIRST])
            wrapped[FIRST] = layout.sinks
            wrapped[COUNT] = waiting - residual[COUNT]
        return PageSpans(self.pool, self.table.reshape(-1), spans, layout.body.width, mirror=self.mirror)

    def cursor(self) -> AppendCursor | None:
        """Return the place of every head's next token, or None if adding them takes more than a write."""
        if (counters := self.counters.tobytes()) != self._counters_at_cursor:
            self._cursor, self._counters_at_cursor = self._find_cursor(), counters
        return self._cursor

    def _find_cursor(self) -> AppendCursor | None:
        layout, heads, past_sinks = self.layout, np.arange(len(self.table)), self.length - self.sinks
        if layout.residual:
            page, rows = layout.residual_page, layout.sinks + past_sinks % layout.residual
            steps = np.minimum(layout.residual - (self.length - self.packed), page.tokens - rows).min()
        else:
            page, rows = layout.body, past_sinks % layout.body.tokens
            steps = page.tokens - rows.max() if page.is_plain and rows.all() else 0
        if steps < 1 or past_sinks.min() < 0 or self.start.any():
            return None
        pages = self.table[:, RESIDUAL_PAGE].copy() if layout.residual else self._in_body(heads, self.length)[0]
        if self._is_unwritable(pages).any():
            return None
        page_spans = self.page_spans()
        residual_end = page_spans.spans[:, RESIDUAL_SPAN, FIRST] + page_spans.spans[:, RESIDUAL_SPAN, COUNT]
        growth = np.zeros_like(page_spans.spans)
        growth[heads, RESIDUAL_SPAN + (residual_end == page.tokens) if layout.residual else BODY_SPAN, COUNT] = 1
        return AppendCursor(page, pages, rows, int(steps), page_spans, growth)

    def append_at(self, cursor: AppendCursor, tokens: Tensor) -> None:
        """Add one token to every head, from `tokens` [..., head_dim] in the order of the heads."""
        self.pool.write_plain(cursor.page, cursor.pages, cursor.rows, tokens)
        self.length += 1
        if not self.layout.residual:
            self.packed += 1
        cursor.advance()
        self._counters_at_cursor = self.counters.tobytes() if cursor.steps_left else b""

    def read(self, heads: Indices, indices: Indices) -> Tensor:
        """Return token `indices[i]` of head `heads[i]`, dequantised to float32. Heads may repeat."""
        return self.page_spans().read(heads, indices - self.start[heads])

    def read_pages(self, heads: Indices, columns: Indices) -> Tensor:
        """Return these full cells of the `body_table` as float32 [cells, tokens, head_dim]. Heads may repeat."""
        body, pool = self.layout.body, self.pool
        pages, rows = np.repeat(self.body_table[heads, columns], body.shape[0]), np.arange(body.shape[0])
        decoded = codec.decode(pool.read_rows(pages, np.tile(rows, len(heads))), body).float().view(-1, *body.shape)
        if body.by_channel:
            return decoded.transpose(1, 2)
        if not self.layout.framed:
            return decoded
        offset, scale = (pool.read_rows(self.table[heads, FRAME_PAGE], np.full(len(heads), row)) for row in (0, 1))
        return decoded * scale.unsqueeze(1) + offset.unsqueeze(1)

    def read_run(self, heads: Indices, start: int, stop: int) -> Tensor:
        """Return [heads, tokens, head_dim] in any float type. The tokens lie past the sinks, in like heads."""
        body, sinks, packed, parts = self.layout.body, int(self.sinks[heads[0]]), int(self.packed[heads[0]]), []
        if start < (end := min(stop, packed)):
            first, offset = divmod(start - sinks, body.tokens)
            columns = np.arange(first, -((sinks - end) // body.tokens)) - self.first_page(heads[:1])
            cells = heads.repeat(len(columns)), np.tile(columns, len(heads))
            if body.is_plain:
                pages = self.pool.contents(self.body_table[cells]).view(getattr(torch, body.kind))
            else:
                pages = self.read_pages(*cells)
            parts.append(pages.reshape(len(heads), -1, body.width)[:, offset : offset + end - start])
        if len(indices := np.arange(max(start, packed), stop)):
            waiting = self.read_residual(heads.repeat(len(indices)), np.tile(indices, len(heads)))
            parts.append(waiting.view(len(heads), len(indices), -1))
        return parts[0] if len(parts) == 1 else torch.cat([part.float() for part in parts], dim=1)

    def narrow(self, start: int, stop: int) -> None:
        """Free the body pages that have none of the tokens [start, stop). Afterwards those can only be read."""
        heads, first = np.arange(len(self.table)), np.minimum(start, self.packed)
        table, dropped = _slid_by(self.table, heads, self.first_page(heads, first) - self.first_page(heads))
        self._set_table(table)
        self._release(dropped)
        self.start[:] = first
        self.length[:] = np.minimum(stop, self.length)
        self._cut_body(heads, np.minimum(stop, self.packed))

    def read_body(self, heads: Indices, indices: Indices) -> Tensor:
        """Return token `indices[i]` of head `heads[i]` as its encoded row. The body must be stored by token."""
        return self.pool.read_rows(*self._in_body(heads, indices))

    def first_page(self, heads: Indices, start: Indices | None = None) -> Indices:
        start = self.start[heads] if start is None else start
        first: Indices = np.maximum(start - self.sinks[heads], 0) // self.layout.body.tokens
        return first

    def _in_body(self, heads: Indices, indices: Indices) -> tuple[Indices, Indices]:
        page, row = np.divmod(indices - self.sinks[heads], self.layout.body.tokens)
        return self.table[heads, BODY + page - self.first_page(heads)], row

    def _in_residual(self, heads: Indices, indices: Indices) -> tuple[Indices, Indices]:
        after_sinks = indices - self.sinks[heads]
        rows = np.where(after_sinks < 0, indices, self.layout.sinks + after_sinks % self.layout.residual)
        return self.table[heads, RESIDUAL_PAGE], rows

    def _plan_growth(self, heads: Indices, counts: Indices, start: Indices | None) -> Growth:
        layout, sinks, packed = self.layout, self.sinks[heads], self.packed[heads]
        start = self.start[heads] if start is None else start
        length = self.length[heads] + counts
        new_packed = packed + np.maximum(length - packed - layout.recent, 0) // layout.step * layout.step
        first_page = self.first_page(heads, start)
        pack_from = np.minimum(np.maximum(packed, sinks + first_page * layout.body.tokens), new_packed)
        return Growth(heads, start, length, pack_from, new_packed, first_page)

    def _body_cells(self, heads: Indices, begin: Indices, end: Indices, first_page: Indices) -> tuple[Indices, Indices]:
        """Return the heads and table columns of the pages that hold body tokens [begin, end)."""
        sinks, tokens = self.sinks[heads], self.layout.body.tokens
        owners, pages = ranges((begin - sinks) // tokens, np.where(end > begin, -((sinks - end) // tokens), 0))
        return heads[owners], BODY + pages - first_page[owners]

    def bytes_after(self, heads: Indices, counts: Indices, start: Indices | None = None) -> int:
        """Return what `nbytes` would be after this `append`."""
        layout, growth = self.layout, self._plan_growth(heads, counts, start)
        table, _ = _slid_by(self.table, heads, growth.first_page - self.first_page(heads))
        body_heads, columns = self._body_cells(heads, growth.pack_from, growth.packed, growth.first_page)
        table = _widened(table, columns)
        residual_heads = heads[counts > 0] if layout.residual else heads[:0]
        if (
            table is self.table
            and not self._is_unwritable(
                np.append(table[body_heads, columns], table[residual_heads, RESIDUAL_PAGE])
            ).any()
        ):
            return self.nbytes
        table = table.copy()
        table[body_heads, columns] = table[residual_heads, RESIDUAL_PAGE] = NO_PAGE
        frames = np.count_nonzero(table[np.unique(body_heads), FRAME_PAGE] < 0) if layout.framed else 0
        written = (
            len(columns) * layout.body.nbytes
            + len(residual_heads) * layout.residual_page.nbytes
            + frames * layout.frame.nbytes
        )
        return int(self.pool.measure(table[table >= 0]) + written + table.nbytes + self.counters.nbytes)

    def append(self, heads: Indices, counts: Indices, tokens: Tensor, start: Indices | None = None) -> None:
        """Add `counts[i]` of the tokens to head `heads[i]`, and move its sliding window to `start[i]`."""
        layout, old_length = self.layout, self.length[heads]
        is_step = layout.residual and start is None and len(tokens) == len(heads) and counts.all()
        if is_step and (old_length - self.packed[heads]).max(initial=0) < layout.residual:
            # Most decode steps: a token for each head, and nothing to pack.
            self._copy_on_write(heads, RESIDUAL_PAGE, layout.residual_page)
            self._write_residual(heads, old_length, codec.saturate(tokens, getattr(torch, layout.exact_dtype)))
            self.length[heads] = old_length + 1
            return
        growth = self._plan_growth(heads, counts, start)
        if start is not None:
            table, dropped = _slid_by(self.table, heads, growth.first_page - self.first_page(heads))
            if table is not self.table:
                self._set_table(table)
                self._release(dropped)
            self.start[heads] = start
        if layout.residual:
            # Tokens that skip the residual buffer are rounded too, so that codes do not depend on chunking.
            tokens = codec.saturate(tokens, getattr(torch, layout.exact_dtype))
        to_row = counts.cumsum() - counts - old_length  # from a head's index to the row of `tokens`
        if (growth.pack_from < growth.packed).any():
            self._pack(growth, old_length, tokens, to_row)
        self.packed[heads], self.length[heads] = growth.packed, growth.length
        if layout.residual:
            owners, indices = ranges(old_length, growth.length)
            exact = (indices < self.sinks[heads][owners]) | (indices >= growth.packed[owners])
            self._copy_on_write(heads[counts > 0], RESIDUAL_PAGE, layout.residual_page)
            self._write_residual(heads[owners[exact]], indices[exact], _rows(tokens, np.flatnonzero(exact)))

    def _pack(self, growth: Growth, old_length: Indices, tokens: Tensor, to_row: Indices) -> None:
        owners, indices = ranges(growth.pack_from, growth.packed)
        heads, rows = growth.heads[owners], indices + to_row[owners]
        waiting = np.flatnonzero(indices < old_length[owners])
        if len(waiting):
            rows[waiting] = len(tokens) + np.arange(len(waiting))
            tokens = torch.cat([tokens, self.read_residual(heads[waiting], indices[waiting])])
        tokens = _rows(tokens, rows)
        if self.layout.framed:
            tokens = self._relative_to_frames(heads, tokens)
        self._make_body_writable(growth.heads, growth.pack_from, growth.packed)
        self._write_body(heads, indices, tokens)

    def _write_body(self, heads: Indices, indices: Indices, tokens: Tensor) -> None:
        if self.layout.body.is_plain:
            self.pool.write_plain(self.layout.body, *self._in_body(heads, indices), tokens)
        else:
            self.pool.write_tokens(self.layout.body, *self._in_body(heads, indices), tokens, self.layout.fitted)

    def _relative_to_frames(self, heads: Indices, tokens: Tensor) -> Tensor:
        """Normalise the tokens by their heads' frames. A frame is fitted to the first tokens packed, and then fixed."""
        distinct, firsts, counts = np.unique(heads, return_index=True, return_counts=True)
        new = self.table[distinct, FRAME_PAGE] < 0
        if new.any():
            fitted = [codec.fit_frame(tokens[i : i + n]) for i, n in zip(firsts[new], counts[new], strict=True)]
            self.set_frames(distinct[new], torch.stack(fitted))
        offset, scale = (self.pool.read_rows(self.table[heads, FRAME_PAGE], np.full(len(heads), row)) for row in (0, 1))
        return (tokens - offset) / scale

    def set_frames(self, heads: Indices, frames: Tensor) -> None:
        self._copy_on_write(heads, FRAME_PAGE, self.layout.frame)
        pages = np.repeat(self.frame_pages[heads], 2)
        self.pool.write_rows(pages, np.arange(len(pages)) % 2, frames.reshape(len(pages), self.layout.body.width))

    def read_residual(self, heads: Indices, indices: Indices) -> Tensor:
        return self.pool.read_rows(*self._in_residual(heads, indices))

    def _write_residual(self, heads: Indices, indices: Indices, tokens: Tensor) -> None:
        self.pool.write_tokens(self.layout.residual_page, *self._in_residual(heads, indices), tokens)

    def overwrite(self, heads: Indices, indices: Indices, tokens: Tensor) -> None:
        """Replace sink tokens, or any tokens if the layout packs nothing. Heads may repeat."""
        layout = self.layout
        if layout.residual:
            self._copy_on_write(np.unique(heads), RESIDUAL_PAGE, layout.residual_page)
            self._write_residual(heads, indices, codec.saturate(tokens, getattr(torch, layout.exact_dtype)))
        else:
            distinct = np.unique(heads)
            self._make_body_writable(
                distinct, self.start[distinct], np.minimum(self.length[distinct], indices.max() + 1)
            )
            self.pool.write_rows(*self._in_body(heads, indices), tokens.to(getattr(torch, layout.body.kind)))

    def most_bytes(self, tokens: int, longest: int, spare_pages: int) -> int:
        """Return an upper bound on `nbytes`, if heads hold `tokens` on average and none more than `longest`."""
        return len(self.table) * most_head_bytes(self.layout, tokens, longest, spare_pages)

    def _is_unwritable(self, pages: Indices) -> Indices:
        """Return which of these entries are missing, shared or offloaded."""
        if (unwritable := pages < 0).any():
            unwritable[~unwritable] = self.pool.references(pages[~unwritable]) > 1
        else:
            unwritable = self.pool.references(pages) > 1
        return np.asarray(unwritable | self.pool.is_offloaded(pages) if self.pool.offload_segments else unwritable)

    def _copy_on_write(self, heads: Indices, columns: Indices | int, page: PageFormat) -> None:
        """Makes these cells of the table hold pages that nothing else refers to."""
        old = self.table[heads, columns]
        (unwritable,) = self._is_unwritable(old).nonzero()
        if not len(unwritable):
            return
        old, new = old[unwritable], self.pool.allocate(page, len(unwritable))
        self.pool.copy(old[old >= 0], new[old >= 0])
        self.table[heads[unwritable], np.broadcast_to(columns, heads.shape)[unwritable]] = new
        self._forget_table()
        self._release(old)

    def _make_body_writable(self, heads: Indices, begin: Indices, end: Indices) -> None:
        cell_heads, columns = self._body_cells(heads, begin, end, self.first_page(heads))
        self.table = _widened(self.table, columns)
        self._copy_on_write(cell_heads, columns, self.layout.body)

    def _cut_body(self, heads: Indices, packed: Indices) -> None:
        """Frees the pages that hold nothing before `packed`."""
        kept_pages = -((self.sinks[heads] - packed) // self.layout.body.tokens) - self.first_page(heads)
        rows = self.table[heads]
        beyond = np.arange(rows.shape[1]) >= BODY + np.maximum(kept_pages, 0)[:, None]
        self.table[heads] = np.where(beyond, NO_PAGE, rows)
        self._set_table(_trimmed(self.table))
        self.packed[heads] = packed
        self._release(rows[beyond])

    def truncate(self, heads: Indices, length: Indices) -> None:
        """Drop the tokens from `length` on. If that cuts a page of columns, its rest returns to the residual buffer."""
        layout, sinks = self.layout, self.sinks[heads]
        step = layout.step if layout.body.is_whole else 1
        packed = np.minimum(self.packed[heads], sinks + np.maximum(length - sinks, 0) // step * step)
        owners, indices = ranges(np.maximum(packed, self.start[heads]), np.minimum(self.packed[heads], length))
        if len(owners):
            decoded = codec.saturate(self.read(heads[owners], indices), getattr(torch, layout.exact_dtype))
            self._copy_on_write(np.unique(heads[owners]), RESIDUAL_PAGE, layout.residual_page)
            self._write_residual(heads[owners], indices, decoded)
        self._cut_body(heads, packed)
        self.length[heads] = length

    def keep(self, heads: Indices, counts: Indices, indices: Indices) -> None:
        """Keeps only these tokens, `counts[i]` of head `heads[i]` in rising order, and frees the pages left over.

        Rows move as they are. A body of columns has to be decoded and packed again.
        """
        layout = self.layout
        owners, new_indices = ranges(np.zeros_like(counts), counts)
        token_heads = heads[owners]
        if layout.body.by_channel:
            decoded = self.read(token_heads, indices) if len(indices) else None
            self.clear(heads, self._kept_sinks(heads, owners, indices))
            if decoded is not None:
                self.append(heads, counts, decoded)
            return
        in_body = (indices >= self.sinks[token_heads]) & (indices < self.packed[token_heads])
        body, exact = np.flatnonzero(in_body), np.flatnonzero(~in_body)
        body_rows = self.read_body(token_heads[body], indices[body]) if len(body) else None
        exact_rows = self.read_residual(token_heads[exact], indices[exact]) if len(exact) else None
        sinks = self._kept_sinks(heads, owners, indices)
        packed = sinks + np.bincount(owners[body], minlength=len(heads))
        self.start[heads], self.sinks[heads], self.length[heads] = 0, sinks, counts
        self._cut_body(heads, packed)
        if body_rows is not None:
            self._make_body_writable(heads, sinks, packed)
            self.pool.write_rows(*self._in_body(token_heads[body], new_indices[body]), body_rows)
        if exact_rows is not None:
            self._copy_on_write(np.unique(token_heads[exact]), RESIDUAL_PAGE, layout.residual_page)
            self._write_residual(token_heads[exact], new_indices[exact], exact_rows)

    def _kept_sinks(self, heads: Indices, owners: Indices, indices: Indices) -> Indices:
        sinks = self.sinks[heads]
        not_yet_filled = np.maximum(sinks - self.length[heads], 0)
        kept: Indices = np.bincount(owners[indices < sinks[owners]], minlength=len(heads)) + not_yet_filled
        return kept

    def clear(self, heads: Indices, sinks: Indices) -> None:
        self.start[heads], self.sinks[heads], self.length[heads] = 0, sinks, 0
        self._cut_body(heads, sinks)


def _widened(table: Indices, columns: Indices) -> Indices:
    """Return the table, padded with `NO_PAGE` if it lacks any of these columns."""
    missing = int(columns.max(initial=0)) + 1 - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing)), constant_values=NO_PAGE) if missing > 0 else table


def _trimmed(table: Indices) -> Indices:
    """Return the table without the trailing columns that no head uses."""
    used = np.flatnonzero((table[:, BODY:] >= 0).any(0))
    return np.ascontiguousarray(table[:, : BODY + int(used.max(initial=-1)) + 1])


def _slid_by(table: Indices, heads: Indices, pages: Indices) -> tuple[Indices, Indices]:
    """Return the table without the first `pages[i]` body pages of head `heads[i]`, and the ids of those pages."""
    if not pages.any():
        return table, table[:0, 0]
    body = table[heads, BODY:]
    columns = np.arange(body.shape[1])
    sources = columns + pages[:, None]
    slid = table.copy()
    moved = np.take_along_axis(body, np.minimum(sources, body.shape[1] - 1), axis=1)
    slid[heads, BODY:] = np.where(sources < body.shape[1], moved, NO_PAGE)
    return slid, body[columns < pages[:, None]]


def _rows(tokens: Tensor, rows: Indices) -> Tensor:
    if len(rows) == len(tokens) and (rows == np.arange(len(rows))).all():
        return tokens
    return tokens.index_select(0, on_device(rows, tokens.device))
