"""Spill files, and the checksums of their records. It imports no torch, since offload workers use it too.

csrc/isa/checksum.hpp computes the same checksum for the records that the native kernel reads.
"""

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

from kvfold.paging.layout import CHECKSUM_BYTES
from kvfold.utils.errors import SpillError

Offsets = NDArray[np.signedinteger[Any]]
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_WORDS_AT_ONCE = 1 << 16  # so that the temporary arrays stay in the CPU's cache


class SpillFile:
    """An unnamed file that only its owner can read. The system deletes it however the process ends."""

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
            # Otherwise one token's read would bring in hundreds of others. The kernel asks for its own read-ahead.
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def fileno(self) -> int:
        return self._file.fileno()

    def check(self) -> None:
        check_process(self._process)
        size = self._size  # read first, since another thread's write may be extending the file
        # The flag is never cleared: a later write would fill the lost part with zeros.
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
        """Allocate the file's blocks before it is mapped, since a full disk would otherwise end the process."""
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


def hash_records(words: NDArray[np.uint32], key: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Hashes each row with NH, the hash of UMAC (RFC 4418), and folds the result to 32 bits."""
    sums = np.empty(len(words), np.uint64)
    for begin in range(0, len(words), step := max(_WORDS_AT_ONCE // words.shape[1], 1)):
        chunk = words[begin : begin + step]
        keyed = np.tile(key, (len(chunk), 1))
        keyed[:, : words.shape[1]] += chunk
        sums[begin : begin + step] = np.multiply(keyed[:, ::2], keyed[:, 1::2], dtype=np.uint64).sum(1)
    return ((sums * _MIXER) >> np.uint64(32)).astype(np.uint32)


class CheckedFile:
    """Holds `count` blocks, each of `records` records. Offsets are as if the file had no checksums.

    A checksum is the record's hash, plus its index in the block, plus a random stamp that the block gets whenever it is
    written. The stamps stay in memory, so a record that has been moved or is out of date fails like a changed one.
    """

    place = "file"

    def __init__(self, directory: Path, count: int, block_bytes: int, records: int) -> None:
        self._file, self._records, self._record_bytes = SpillFile(directory), records, block_bytes // records
        self._random = np.random.default_rng()
        self.key = self._random_words(-(-self._record_bytes // 8) * 2)
        self.stamps = np.zeros(count, np.uint32)

    def _random_words(self, count: int) -> NDArray[np.uint32]:
        return self._random.integers(1 << 32, size=count, dtype=np.uint32)

    def fileno(self) -> int:
        return self._file.fileno()

    def check(self) -> None:
        self._file.check()

    def _checksums(self, record_ids: Offsets, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        slots, indices = np.divmod(record_ids, self._records)
        return np.asarray(hash_records(words, self.key) + self.stamps[slots] + indices.astype(np.uint32))

    def read(self, offsets: Offsets, size: int) -> NDArray[np.uint8]:
        """Return uint8 [offsets, size]. Each read is whole records, or the same part of one record.

        Raises `SpillError` if a checksum does not match.
        """
        firsts, skipped = np.divmod(offsets.astype(np.int64), self._record_bytes)
        count, stride = -(-size // self._record_bytes), self._record_bytes + CHECKSUM_BYTES
        record_ids = (firsts[:, None] + np.arange(count)).ravel()
        stored = self._file.read(record_ids * stride, stride)
        words = stored.view(np.uint32)
        if not np.array_equal(self._checksums(record_ids, words[:, :-1]), words[:, -1]):
            raise self._file.unreadable("it does not match its checksums, so something else has changed it")
        begin = int(skipped.max(initial=0))
        data = stored[:, begin : min(begin + size, self._record_bytes)]
        return np.ascontiguousarray(data).reshape(len(offsets), size)

    def write(self, offsets: Offsets, rows: NDArray[np.uint8]) -> None:
        """Writes whole blocks."""
        slots = offsets.astype(np.int64) // (self._records * self._record_bytes)
        record_ids = (slots[:, None] * self._records + np.arange(self._records)).ravel()
        self.stamps[slots] = self._random_words(len(slots))
        words = np.ascontiguousarray(rows).view(np.uint32).reshape(len(record_ids), -1)
        stored = np.column_stack([words, self._checksums(record_ids, words)]).view(np.uint8)
        self._file.write(record_ids * stored.shape[1], stored)


def check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise SpillError("This cache has spilled in another process, which may overwrite it. Build a new cache here.")


def _runs(offsets: Offsets, rows: NDArray[np.uint8]) -> Iterator[tuple[int, memoryview]]:
    """Yield the offset and the bytes of each run of rows that are adjacent in the file."""
    starts = np.flatnonzero(np.diff(offsets, prepend=-2 * rows.shape[1]) != rows.shape[1]).tolist()
    for begin, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield int(offsets[begin]), rows[begin:end].reshape(-1).data
