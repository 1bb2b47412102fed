"""Fetches offloaded pages to the device on the copy stream, with double buffering."""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvfold.kernels.gpu.launching import launch
from kvfold.kernels.gpu.reading import BODY, COUNT, ENTRY, FIRST, SPAN, pointer
from kvfold.kernels.gpu.shapes import Block, Side
from kvfold.kernels.gpu.softmax import BODY_BEGIN, BODY_END, JOB, KEY_SPANS, VALUE_SPANS
from kvfold.paging.addresses import OFFLOADED_BIT
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.metadata import AttentionMetadata
from kvfold.paging.offload_segment import OffloadedSlab
from kvfold.paging.pool import Pool
from kvfold.utils.devices import copies

_AT_ONCE = tl.constexpr(4096)


@triton.jit
def _copy_page(source: Block, target: Block, side: tl.constexpr) -> None:
    """Copy one page. It is read in the source's order, since those reads cross the bus."""
    row: tl.constexpr = side.nbytes // side.tokens // 2
    for low in range(0, side.nbytes // 2, _AT_ONCE):
        places = low + tl.arange(0, _AT_ONCE)
        is_inside, origins = places < side.nbytes // 2, places
        if side.record:
            token, field = places // row, places % row
            origins = token * (side.record // 2) + field
            if side.bits:
                word, words = field - 2 * side.groups, row - 2 * side.groups
                in_codes = 2 * (side.groups * side.tokens + token // 2 * words + word) + token % 2
                places = tl.where(word < 0, field * side.tokens + token, in_codes)
        halves = source.to(tl.pointer_type(tl.int16)) if side.record * side.bits else pointer(source, tl.int16)
        tl.store(pointer(target, tl.int16) + places, tl.load(halves + origins, is_inside), is_inside)


@triton.jit(do_not_specialize=["column"])
def fetch_pages(
    jobs: Block,
    key_table: Block,
    value_table: Block,
    stand_ins: Block,
    buffer: Block,
    staged: Block,
    column: Block,
    keys: tl.constexpr,
    values: tl.constexpr,
) -> None:
    """A program copies one job's page from `column` on, and lists the copy in `staged`, or 1 if it made none."""
    job, page, columns = jobs + tl.program_id(0) * JOB, column + tl.program_id(1), tl.num_programs(1)
    cell = 2 * tl.program_id(0) * columns + tl.program_id(1)
    first = tl.load(job + KEY_SPANS + COUNT) - tl.load(job + KEY_SPANS + BODY * SPAN + FIRST) + page * keys.tokens
    is_attended = (first < tl.load(job + BODY_END)) & (first + keys.tokens > tl.load(job + BODY_BEGIN))
    key_page = tl.load(key_table + tl.load(job + KEY_SPANS + BODY * SPAN + ENTRY) + page, is_attended, 0)
    value_page = tl.load(value_table + tl.load(job + VALUE_SPANS + BODY * SPAN + ENTRY) + page, is_attended, 0)
    if stand_ins is not None:
        is_in_file = key_page == 1
        key_page = tl.load(stand_ins + cell, is_in_file, key_page)
        value_page = tl.load(stand_ins + cell + columns, is_in_file, value_page)
    is_fetched = (key_page & 1 == 1) & (key_page != 1)
    number = (tl.program_id(0) * columns + tl.program_id(1)).to(tl.int64)
    target = buffer.to(tl.int64) + number * (keys.nbytes + values.nbytes)
    tl.store(staged + cell, tl.where(is_fetched, target, 1))
    tl.store(staged + cell + columns, tl.where(is_fetched, target + keys.nbytes, 1))
    if is_fetched:
        _copy_page(key_page - 1, target, keys)
        _copy_page(value_page - 1, target + keys.nbytes, values)


class Fetcher:
    """Fetches the offloaded pages among each head's tokens [begin, end). `heads` is [layers, jobs]."""

    def __init__(
        self,
        metadata: AttentionMetadata,
        heads: Indices,
        begin: Indices,
        end: Indices,
        sides: tuple[Side, Side],
        addresses: tuple[Tensor, Tensor],
    ) -> None:
        self._pool, self._sides, self._addresses = metadata.keys.pool, sides, addresses
        spans, tokens = metadata.keys.spans[heads.ravel()], sides[0].tokens
        origin = spans[:, 0, COUNT.value] - spans[:, 1, FIRST.value]
        begin, end = begin[heads.ravel()], end[heads.ravel()]
        owners, columns = ranges((begin - origin) // tokens, -((origin - end) // tokens) * (begin < end))
        pages = metadata.keys.pages[spans[owners, 1, ENTRY.value] + columns]
        is_fetched = self._pool.is_offloaded(pages) & ~self._pool.is_offloaded(pages, "worker")
        layers, jobs = np.divmod(owners[is_fetched], heads.shape[1])
        cells = np.stack([jobs, columns[is_fetched], pages[is_fetched]])
        self._cells = np.split(cells, np.searchsorted(layers, np.arange(1, len(heads))), axis=1)
        self._buffers: list[tuple[Tensor, Tensor, copies.Mark]] = []
        if len(jobs):
            device, size = self._pool.device, heads.shape[1] * (sides[0].nbytes + sides[1].nbytes)
            self._columns = min(max(metadata.buffer_bytes // 2 // size, 1), int(columns.max()) + 1)
            for _ in range(2):
                buffer = torch.empty(self._columns * size, dtype=torch.uint8, device=device)
                staged = torch.empty(heads.shape[1], 2, self._columns, dtype=torch.int64, device=device)
                self._buffers.append((buffer, staged, copies.mark(device)))

    def stream(self, layer: int, jobs: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Yield tables of copies, each with its first column. Queue the kernel that reads one before the next."""
        cells, device = self._cells[layer], self._pool.device
        if not cells.size:
            return
        in_files = cells[:, self._pool.is_offloaded(cells[2], "file")]
        for column in range(int(cells[1].min()), int(cells[1].max()) + 1, self._columns):
            buffer, staged, last_read = self._buffers[0]
            with copies.copying(device, after=last_read):
                stand_ins, _kept = self._from_files(in_files, column, staged, last_read)
                arguments = jobs, *self._addresses, stand_ins, buffer, staged, column, *self._sides
                launch(fetch_pages, device, (len(jobs), self._columns), *arguments, warps=4, stages=1)
            copies.wait_for(device, copies.copies_so_far(device))
            yield staged, column
            self._buffers = [self._buffers[1], (buffer, staged, copies.mark(device))]

    def _from_files(
        self, cells: Indices, column: int, staged: Tensor, last_read: copies.Mark
    ) -> tuple[Tensor | None, list[Tensor]]:
        jobs, columns, pages = cells[:, (cells[1] >= column) & (cells[1] < column + self._columns)]
        if not len(pages):
            return None, []
        copies.finish(last_read)  # or the host could run ahead, and hold the whole file in pinned memory
        table = np.full(staged.shape, OFFLOADED_BIT, np.int64)
        table[jobs, :, columns - column], kept = _read_files(self._pool, pages, None)
        return on_device(table, self._pool.device), kept


def _read_files(pool: Pool, pages: Indices, tokens: Indices | None) -> tuple[Indices, list[Tensor]]:
    """Upload key pages and their values. Return the copies' addresses [pages, 2], and the tensors that hold them.

    With `tokens`, a copy may hold only that token.
    """
    addresses, kept = np.empty((len(pages), 2), np.int64), []
    for slab, where, slots in pool.by_slab(pages):
        assert isinstance(slab, OffloadedSlab)
        block = slab.block
        skipped = tokens[where] * block.token_bytes if tokens is not None and block.by_token else 0
        size = block.token_bytes if tokens is not None and block.by_token else block.nbytes
        offsets, which = np.unique(slots.astype(np.int64) * block.nbytes + skipped, return_inverse=True)
        kept.append(copies.send(torch.from_numpy(slab.backing.read(offsets, size)), pool.device))
        addresses[where] = (kept[-1].data_ptr() + which * size - skipped + OFFLOADED_BIT)[:, None] + [
            0,
            block.values_offset,
        ]
    return addresses, kept


def copies_of_tokens(metadata: AttentionMetadata, layer: int, chosen: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Upload the chosen tokens that are in files. Return addresses [jobs, 2, chosen], and the tensors behind them.

    The host has to wait for the device to learn which tokens were chosen.
    """
    pool, indices = metadata.keys.pool, chosen.cpu().numpy()
    jobs, places = np.nonzero(indices >= 0)
    heads = (jobs // metadata.kv_heads * metadata.layers + layer) * metadata.kv_heads + jobs % metadata.kv_heads
    pages, tokens, _ = metadata.keys.locate(heads, indices[jobs, places])
    in_file, table = pool.is_offloaded(pages, "file"), np.zeros((len(indices), 2, indices.shape[1]), np.int64)
    table[jobs[in_file], :, places[in_file]], kept = _read_files(pool, pages[in_file], tokens[in_file])
    return on_device(table, pool.device), kept
