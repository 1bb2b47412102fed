"""Takes some heads of a stream out as plain arrays, and puts them back. docs/formats.md describes the arrays.

They follow from the counters alone, with no page ids, and hold nothing of what unused slots happen to contain.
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
    """The same, with the last axis in bytes."""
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
    """For each head in turn, its sinks and then the tokens that wait for the body."""
    start, sinks, packed, length = counters
    begins, ends = (
        np.stack(pair, 1).ravel() for pair in ((start, np.maximum(start, packed)), (np.minimum(sinks, length), length))
    )
    owners, indices = ranges(begins, ends)
    return owners // 2, indices


def _page_range(counters: Indices, layout: Layout, skipped: int) -> tuple[Indices, Indices]:
    """The body pages that hold tokens, after the first `skipped` body tokens."""
    start, sinks, packed, _ = counters
    first = np.maximum(start - sinks, skipped) // layout.body.tokens
    return first, np.maximum(-((sinks - packed) // layout.body.tokens), first)


def _row_bytes(layout: Layout) -> int:
    return layout.residual_page.nbytes // layout.residual_page.tokens if layout.residual else 0


def export_heads(stream: PageTable, heads: Indices, name: str, skipped: int = 0) -> dict[str, Array | DeferredArray]:
    """The stream must not change until the pages have been made."""
    layout, counters = stream.layout, stream.counters[:, heads]
    first, end = _page_range(counters, layout, skipped)

    def pages() -> Array:
        owners, numbers = ranges(first, end)
        own = heads[owners]
        filled = np.minimum(stream.body_tokens(own) - numbers * layout.body.tokens, layout.body.tokens)
        return read_pages(stream, own, numbers - stream.first_page(own), filled)

    tensors: dict[str, Array | DeferredArray] = {f"{name}.counters": counters}
    tensors |= _export_exact(stream, heads, name, counters) | _export_headers(stream, heads, name)
    return tensors | {f"{name}.pages": DeferredArray((int((end - first).sum()), layout.body.nbytes), pages)}


def _export_headers(stream: PageTable, heads: Indices, name: str) -> dict[str, Array]:
    """Each once, with the number of pages in its block."""
    if not isinstance(stream, CodedPageTable) or not stream.headers:
        return {}
    owners, columns = ranges(np.zeros_like(heads), stream.headers.length[heads])
    pages = stream.headers.body_table[heads[owners], columns]
    firsts = np.flatnonzero((columns == 0) | (pages != np.roll(pages, 1)))
    data = read_pages(stream.headers, heads[owners[firsts]], columns[firsts])
    return {f"{name}.headers": data, f"{name}.blocks": np.diff(firsts, append=len(pages)).astype(np.int64)}


def _import_headers(stream: PageTable, owners: Indices, name: str, archive: Archive) -> None:
    """`owners` has the head of each page."""
    if not isinstance(stream, CodedPageTable) or not stream.headers:
        return
    counts = archive.read(f"{name}.blocks", (None,), "I64")
    data = archive.read(f"{name}.headers", (len(counts), stream.headers.layout.body.nbytes))
    ends = counts.cumsum()
    is_whole = ((counts > 0) & (counts <= len(owners))).all() and counts.sum() == len(owners)
    archive.require(is_whole and (owners[ends - counts] == owners[ends - 1]).all(), f"{name}.blocks are out of range")
    for head, count, header in zip(owners[ends - 1].tolist(), counts.tolist(), data, strict=True):
        stream.headers.repeat_page(head, count, header[None])


def export_opening(stream: PageTable, heads: Indices, name: str) -> dict[str, Array]:
    """All that comes before the body."""
    return _export_exact(stream, heads, name, _opening_counters(stream, heads))


def _opening_counters(stream: PageTable, heads: Indices) -> Indices:
    return np.repeat([[0], *[[stream.layout.sinks]] * 3], len(heads), axis=1)


def _export_exact(stream: PageTable, heads: Indices, name: str, counters: Indices) -> dict[str, Array]:
    layout, tensors = stream.layout, {}
    if layout.residual:
        owners, indices = _exact_tokens(counters)
        rows = as_bytes(stream.read_residual(heads[owners], indices)) if len(owners) else None
        tensors[f"{name}.exact"] = np.empty((0, _row_bytes(layout)), np.uint8) if rows is None else rows
    if layout.framed:
        tensors[f"{name}.frames"] = read_frames(stream, heads)
    return tensors


def read_frames(stream: PageTable, heads: Indices) -> Array:
    """Zeros for a head that has none yet."""
    frames, pages = np.zeros((len(heads), stream.layout.frame.nbytes), np.uint8), stream.frame_pages[heads]
    if (pages >= 0).any():
        frames[pages >= 0] = download(stream.pool.contents(pages[pages >= 0]))
    return frames


def read_pages(stream: PageTable, heads: Indices, columns: Indices, filled: Indices | None = None) -> Array:
    """These cells of the `body_table`, with zeros after the first `filled` tokens of each."""
    body, pool = stream.layout.body, stream.pool
    if not len(heads):
        return np.empty((0, body.nbytes), np.uint8)
    ids = stream.body_table[heads, columns]
    data = pool.contents(ids)
    if filled is not None and (filled < body.tokens).any():
        partial = np.flatnonzero(filled < body.tokens)
        owners, rows = ranges(np.zeros_like(partial), filled[partial])
        data[on_device(partial, pool.device)] = 0
        Slab(body, len(ids), pool.device, data).write(partial[owners], rows, pool.read_rows(ids[partial[owners]], rows))
    return download(data)


def import_heads(stream: PageTable, heads: Indices, name: str, archive: Archive, skipped: int = 0) -> None:
    """The heads hold nothing but their first `skipped` body tokens."""
    layout, counters = stream.layout, archive.read(f"{name}.counters", (4, len(heads)), "I64")
    archive.require(_are_possible(counters, layout, skipped), f"{name}.counters are out of range")
    first, end = _page_range(counters, layout, skipped)
    pages = archive.read(f"{name}.pages", (int((end - first).sum()), layout.body.nbytes))
    stream.counters[:, heads] = counters
    _import_exact(stream, heads, name, archive)
    owners, numbers = ranges(first, end)
    own = heads[owners]
    stream.pool.write_pages(stream.new_pages(own, numbers - stream.first_page(own)), pages)
    _import_headers(stream, own, name, archive)


def import_opening(stream: PageTable, heads: Indices, name: str, archive: Archive) -> None:
    stream.counters[:, heads] = _opening_counters(stream, heads)
    _import_exact(stream, heads, name, archive)


def _import_exact(stream: PageTable, heads: Indices, name: str, archive: Archive) -> None:
    layout, device = stream.layout, stream.pool.device
    if layout.residual:
        owners, indices = _exact_tokens(stream.counters[:, heads])
        rows = archive.read(f"{name}.exact", (len(owners), _row_bytes(layout)))
        stream.overwrite(heads[owners], indices, from_bytes(rows, getattr(torch, layout.exact_dtype), device))
    if layout.framed:
        frames = archive.read(f"{name}.frames", (len(heads), layout.frame.nbytes))
        present = frames.any(1)
        first, end = _page_range(stream.counters[:, heads], layout, 0)
        archive.require((present | (first == end)).all(), f"{name}.frames are missing")
        stream.set_frames(heads[present], from_bytes(frames[present], torch.float32, device))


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
