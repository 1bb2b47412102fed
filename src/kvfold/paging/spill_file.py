"""A spill file. No torch here, since workers use it too."""

import contextlib
import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfold.utils.errors import SpillError

Offsets = NDArray[np.signedinteger[Any]]


class SpillFile:
    """Only its owner can read it, and it has no name, so the system deletes it however the process ends."""

    place = "file"

    def __init__(self, directory: Path) -> None:
        self._directory, self._process = directory, os.getpid()
        self._size, self._is_cut, self._lock = 0, False, threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(buffering=0, prefix="kvfold-", dir=directory)  # noqa: SIM115
        except OSError as error:
            raise self._unwritable(error) from None
        weakref.finalize(self, self._file.close)
        with contextlib.suppress(OSError, AttributeError):  # it makes every read a little cheaper
            fcntl.fcntl(self.fileno(), fcntl.F_SETFL, os.O_NOATIME)
        if hasattr(os, "posix_fadvise"):
            # Or one token's read would bring in hundreds of others. The kernel asks for its own read-ahead.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def fileno(self) -> int:
        return self._file.fileno()

    def check(self) -> None:
        check_process(self._process)
        size = self._size  # before the file's own, which another thread's write may be raising
        # Once and for all: a later write would fill the lost part with zeros.
        self._is_cut = self._is_cut or os.fstat(self.fileno()).st_size < size
        if self._is_cut:
            raise self.unreadable("the file has been cut short")

    def read(self, offsets: Offsets, size: int) -> NDArray[np.uint8]:
        self.check()
        rows = np.empty((len(offsets), size), np.uint8)
        for offset, part in _runs(offsets, rows):
            while len(part):
                try:
                    count = os.preadv(self.fileno(), [part], offset)
                except OSError as error:
                    raise self.unreadable(error.strerror) from None
                if not count:
                    raise self.unreadable("the file has been cut short")
                offset, part = offset + count, part[count:]
        return rows

    def write(self, offsets: Offsets, rows: NDArray[np.uint8]) -> None:
        for offset, part in _runs(offsets, rows):
            while len(part):
                self.check()
                try:
                    count = os.pwrite(self.fileno(), part, offset)
                except OSError as error:
                    raise self._unwritable(error) from None
                offset, part = offset + count, part[count:]
                with self._lock:
                    self._size = max(self._size, offset)

    def reserve(self, size: int) -> None:
        """Before it is mapped, since a full disk would otherwise end the process."""
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fileno(), 0, size)
            else:
                os.ftruncate(self.fileno(), size)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> SpillError:
        return SpillError(
            f"Cannot spill to {self._directory}: {error.strerror}. "
            "Make room there, or choose another directory with spill_dirs or --spill-dir."
        )

    def unreadable(self, cause: str | None) -> SpillError:
        return SpillError(
            f"Cannot read the spill file in {self._directory}: {cause}. Call reset(), or use a new cache."
        )


def check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise SpillError("This cache has spilled in another process, which may overwrite it. Build a new one in this.")


def _runs(offsets: Offsets, rows: NDArray[np.uint8]) -> Iterator[tuple[int, memoryview]]:
    """Rows that follow each other in the file, as one."""
    starts = np.flatnonzero(np.diff(offsets, prepend=-2 * rows.shape[1]) != rows.shape[1]).tolist()
    for begin, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield int(offsets[begin]), rows[begin:end].reshape(-1).data
