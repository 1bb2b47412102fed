"""The tier after a GPU: pinned RAM, which its kernels can read by address."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.paging.indexing import Indices
from kvfold.utils.devices import copies


class HostMemory:
    place = "host"

    def __init__(self, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._bytes = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device, self.address = device, self._bytes.data_ptr()
        # PyTorch cannot tell that a queued kernel still reads it.
        weakref.finalize(self, lambda _: copies.synchronize(device), self._bytes).atexit = False

    def read(self, offsets: Indices, size: int) -> NDArray[np.uint8]:
        copies.finish(copies.copies_so_far(self._device))
        return np.lib.stride_tricks.sliding_window_view(self._bytes.numpy(), size)[offsets]

    def take(self, offsets: Indices, rows: Tensor) -> None:
        """Writes on the copy stream, and does not wait for that."""
        size = rows.shape[1]
        starts = np.flatnonzero(np.diff(offsets, prepend=-2 * size) != size).tolist()
        for begin, end in zip(starts, [*starts[1:], len(rows)], strict=False):
            run = rows[begin:end].flatten()
            copies.begin_download(run, self._bytes.narrow(0, int(offsets[begin]), len(run)))

    def check(self) -> None:
        pass
