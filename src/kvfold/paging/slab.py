"""One allocation that holds many pages of one format."""

import contextlib
import functools
import mmap

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import PageFormat


class Slab:
    """Pages addressed by slot, and their reference counts. Rows are in the form that `codec.encode` gives."""

    def __init__(self, page: PageFormat, count: int, device: torch.device, data: Tensor | None = None) -> None:
        self.page = page
        self.references = np.zeros(count, np.int32)
        self.used = 0
        self._mapping: mmap.mmap | None = None
        # A cache that was filled under inference_mode() must stay writable outside it.
        with torch.inference_mode(False):
            self.data = (self._allocate(count * page.nbytes, device) if data is None else data).view(count, page.nbytes)
            rows, columns = page.shape
            if page.is_packed:
                words = self.data.view(torch.int16)
                header = 2 * rows * columns // page.group
                self._headers = words[:, :header].unflatten(1, (-1, rows)).transpose(1, 2)
                # Two rows are interleaved word by word, which is what the CPU's pair dot products take.
                self._codes = words[:, header:].unflatten(1, (rows // 2, -1, 2)).transpose(2, 3)
            elif not page.is_coded:
                self._rows = self.data.view(getattr(torch, page.kind)).view(-1, columns)

    @functools.cached_property
    def array(self) -> NDArray[np.uint8]:
        """`data` as a NumPy array. Only for a slab on a CPU."""
        return self.data.numpy()

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        if device.type != "cpu" or not hasattr(mmap, "MAP_PRIVATE"):
            return torch.empty(size, dtype=torch.uint8, device=device)
        # Unlike the heap, a mapping costs nothing until it is written, and can be returned piece by piece.
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._advise("MADV_NOHUGEPAGE", 0, size)
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def _advise(self, advice: str, begin: int, end: int) -> None:
        begin += -begin % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        if self._mapping is not None and begin < end and hasattr(mmap, advice):
            with contextlib.suppress(OSError):  # not every kernel knows every advice
                self._mapping.madvise(getattr(mmap, advice), begin, end - begin)

    def return_free_memory(self) -> None:
        edges = np.flatnonzero(np.diff(self.references == 0, prepend=False, append=False))
        for begin, end in (edges.reshape(-1, 2) * self.page.nbytes).tolist():
            self._advise("MADV_DONTNEED", begin, end)

    def contents(self, slots: Indices) -> Tensor:
        """Return uint8 [slots, bytes]: a copy of whole pages."""
        return self.data.index_select(0, on_device(slots, self.data.device))

    def read(self, slots: Indices, rows: Indices) -> Tensor:
        if not self.page.is_packed:
            return self._rows.index_select(0, self._row_numbers(slots, rows))
        slot, row = on_device(slots, self.data.device), on_device(rows, self.data.device)
        return torch.cat([self._headers[slot, row], self._codes[slot, row >> 1, row & 1]], dim=1)

    def write(self, slots: Indices, rows: Indices, encoded: Tensor) -> None:
        if not self.page.is_packed:
            self._rows.index_copy_(0, self._row_numbers(slots, rows), encoded)
            return
        slot, row = on_device(slots, self.data.device), on_device(rows, self.data.device)
        header = self._headers.shape[-1]
        self._headers[slot, row] = encoded[:, :header]
        self._codes[slot, row >> 1, row & 1] = encoded[:, header:]

    def _row_numbers(self, slots: Indices, rows: Indices) -> Tensor:
        return on_device(slots.astype(np.int64) * self.page.tokens + rows, self.data.device)
