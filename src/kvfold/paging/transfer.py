"""Exports heads of a page table as plain arrays, and imports them. docs/reference/formats.md describes the arrays.

The arrays' shapes follow from the counters alone. They hold no page ids, and no leftovers from unused slots.
"""

import numpy as np
import torch
from torch import Tensor

from kvfold.paging.coded import CodedPageTable
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.layout import MAX_TOKENS, Layout
from kvfold.paging.page_table import PageTable
from kvfold.paging.slab import Slab
from kvfold.utils.archive import Archive, Array, DeferredArray
from kvfold.utils.devices.copies import download, upload


def as_bytes(tensor: Tensor) -> Array:
    """Return the tensor as a uint8 array on the host, with the last axis in bytes."""
    shape = *tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize
    return (
        download(tensor.contiguous().view(-1).view(torch.uint8)).reshape(shape)
        if tensor.numel()
        else np.empty(shape, np.uint8)
    )


def from_bytes(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = *array.shape[:-1], array.shape[-1] // dtype.itemsize
    if not array.size:
        return torch.empty(shape, dtype=dtype, device=device)
    return upload(np.require(array, requirements=["C", "W"]), device).view(dtype)


def _exact_tokens(counters: Indices) -> tuple[Indices, Indices]:
    """Return the heads and indices of the unquantised tokens: each head's sinks, then its residual buffer."""
    start, sinks, packed, length = counters
    begins, ends = (
        np.stack(pair, 1).ravel() for pair in ((start, np.maximum(start, packed)), (np.minimum(sinks, length), length))
    )
    owners, indices = ranges(begins, ends)
    return owners // 2, indices


def _page_range(counters: Indices, layout: Layout, skipped: int) -> tuple[Indices, Indices]:
    """Return each head's range of body pages that hold tokens, after the first `skipped` body tokens."""
    start, sinks, packed, _ = counters
    first = np.maximum(start - sinks, skipped) // layout.body.tokens
    return first, np.maximum(-((sinks - packed) // layout.body.tokens), first)


def _row_bytes(layout: Layout) -> int:
    return layout.residual_page.nbytes // layout.residual_page.tokens if layout.residual else 0


def export_heads(
    page_table: PageTable, heads: Indices, name: str, skipped: int = 0
) -> dict[str, Array | DeferredArray]:
    """Return these heads' arrays. The pages are deferred, and the table must not change until they are read."""
    layout, counters = page_table.layout, page_table.counters[:, heads]
    first, end = _page_range(counters, layout, skipped)

    def pages() -> Array:
        owners, page_numbers = ranges(first, end)
        page_heads = heads[owners]
        filled = np.minimum(page_table.body_tokens(page_heads) - page_numbers * layout.body.tokens, layout.body.tokens)
        return read_pages(page_table, page_heads, page_numbers - page_table.first_page(page_heads), filled)

    tensors: dict[str, Array | DeferredArray] = {f"{name}.counters": counters}
    tensors |= _export_exact(page_table, heads, name, counters) | _export_headers(page_table, heads, name)
    return tensors | {f"{name}.pages": DeferredArray((int((end - first).sum()), layout.body.nbytes), pages)}


def _export_headers(page_table: PageTable, heads: Indices, name: str) -> dict[str, Array]:
    """Return each header once, with the number of pages in its block."""
    if not isinstance(page_table, CodedPageTable) or not page_table.headers:
        return {}
    owners, columns = ranges(np.zeros_like(heads), page_table.headers.length[heads])
    pages = page_table.headers.body_table[heads[owners], columns]
    firsts = np.flatnonzero((columns == 0) | (pages != np.roll(pages, 1)))
    data = read_pages(page_table.headers, heads[owners[firsts]], columns[firsts])
    return {f"{name}.headers": data, f"{name}.blocks": np.diff(firsts, append=len(pages)).astype(np.int64)}


def _import_headers(page_table: PageTable, owners: Indices, name: str, archive: Archive) -> None:
    """`owners` has the head of each page."""
    if not isinstance(page_table, CodedPageTable) or not page_table.headers:
        return
    counts = archive.read(f"{name}.blocks", (None,), "I64")
    data = archive.read(f"{name}.headers", (len(counts), page_table.headers.layout.body.nbytes))
    ends = counts.cumsum()
    is_whole = ((counts > 0) & (counts <= len(owners))).all() and counts.sum() == len(owners)
    archive.require(is_whole and (owners[ends - counts] == owners[ends - 1]).all(), f"{name}.blocks are out of range")
    for head, count, header in zip(owners[ends - 1].tolist(), counts.tolist(), data, strict=True):
        page_table.headers.repeat_page(head, count, header[None])


def export_opening(page_table: PageTable, heads: Indices, name: str) -> dict[str, Array]:
    """Return the arrays that come before the body: the sinks and the frames."""
    return _export_exact(page_table, heads, name, _opening_counters(page_table, heads))


def _opening_counters(page_table: PageTable, heads: Indices) -> Indices:
    return np.repeat([[0], *[[page_table.layout.sinks]] * 3], len(heads), axis=1)


def _export_exact(page_table: PageTable, heads: Indices, name: str, counters: Indices) -> dict[str, Array]:
    layout, tensors = page_table.layout, {}
    if layout.residual:
        owners, indices = _exact_tokens(counters)
        rows = as_bytes(page_table.read_residual(heads[owners], indices)) if len(owners) else None
        tensors[f"{name}.exact"] = np.empty((0, _row_bytes(layout)), np.uint8) if rows is None else rows
    if layout.framed:
        tensors[f"{name}.frames"] = read_frames(page_table, heads)
    return tensors


def read_frames(page_table: PageTable, heads: Indices) -> Array:
    """Return the bytes of each head's frame, or zeros for a head that has none yet."""
    frames, pages = np.zeros((len(heads), page_table.layout.frame.nbytes), np.uint8), page_table.frame_pages[heads]
    if (pages >= 0).any():
        frames[pages >= 0] = download(page_table.pool.contents(pages[pages >= 0]))
    return frames


def read_pages(page_table: PageTable, heads: Indices, columns: Indices, filled: Indices | None = None) -> Array:
    """Return the bytes of these cells of the `body_table`, with zeros after the first `filled` tokens of each."""
    body, pool = page_table.layout.body, page_table.pool
    if not len(heads):
        return np.empty((0, body.nbytes), np.uint8)
    ids = page_table.body_table[heads, columns]
    data = pool.contents(ids)
    if filled is not None and (filled < body.tokens).any():
        partial = np.flatnonzero(filled < body.tokens)
        owners, rows = ranges(np.zeros_like(partial), filled[partial])
        data[on_device(partial, pool.device)] = 0
        Slab(body, len(ids), pool.device, data).write(partial[owners], rows, pool.read_rows(ids[partial[owners]], rows))
    return download(data)


def import_heads(page_table: PageTable, heads: Indices, name: str, archive: Archive, skipped: int = 0) -> None:
    """Fill these heads from an archive. They must hold nothing but their first `skipped` body tokens."""
    layout, counters = page_table.layout, archive.read(f"{name}.counters", (4, len(heads)), "I64")
    archive.require(_are_possible(counters, layout, skipped), f"{name}.counters are out of range")
    first, end = _page_range(counters, layout, skipped)
    pages = archive.read(f"{name}.pages", (int((end - first).sum()), layout.body.nbytes))
    page_table.counters[:, heads] = counters
    _import_exact(page_table, heads, name, archive)
    owners, page_numbers = ranges(first, end)
    page_heads = heads[owners]
    page_table.pool.write_pages(
        page_table.new_pages(page_heads, page_numbers - page_table.first_page(page_heads)), pages
    )
    _import_headers(page_table, page_heads, name, archive)


def import_opening(page_table: PageTable, heads: Indices, name: str, archive: Archive) -> None:
    page_table.counters[:, heads] = _opening_counters(page_table, heads)
    _import_exact(page_table, heads, name, archive)


def _import_exact(page_table: PageTable, heads: Indices, name: str, archive: Archive) -> None:
    layout, device = page_table.layout, page_table.pool.device
    if layout.residual:
        owners, indices = _exact_tokens(page_table.counters[:, heads])
        rows = archive.read(f"{name}.exact", (len(owners), _row_bytes(layout)))
        page_table.overwrite(heads[owners], indices, from_bytes(rows, getattr(torch, layout.exact_dtype), device))
    if layout.framed:
        frames = archive.read(f"{name}.frames", (len(heads), layout.frame.nbytes))
        present = frames.any(1)
        first, end = _page_range(page_table.counters[:, heads], layout, 0)
        archive.require((present | (first == end)).all(), f"{name}.frames are missing")
        page_table.set_frames(heads[present], from_bytes(frames[present], torch.float32, device))


def _are_possible(counters: Indices, layout: Layout, skipped: int) -> bool:
    if ((counters < 0) | (counters > MAX_TOKENS)).any():
        return False
    start, sinks, packed, length = counters
    conditions = [
        start <= length,
        sinks <= layout.sinks,
        sinks + skipped <= packed,
        packed <= np.maximum(length, sinks),
        length - packed <= layout.residual,
        (packed - sinks) % (layout.body.tokens if layout.body.is_whole else 1) == 0,
        (start == 0) & (sinks == layout.sinks) | (not skipped),
    ]
    return all(condition.all() for condition in conditions)
