"""A spill file whose every record is followed by a checksum. No torch here, since workers use it too.

csrc/isa/checksum.hpp computes the same checksum for the records that the native kernel reads.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvfold.paging.layout import CHECKSUM_BYTES
from kvfold.paging.spill_file import Offsets, SpillFile

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_WORDS_AT_ONCE = 1 << 16  # so that the temporary arrays stay in the CPU's cache


def hash_records(words: NDArray[np.uint32], key: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Hashes each row with NH, the hash of UMAC (RFC 4418), and folds the result to 32 bits."""
    sums = np.empty(len(words), np.uint64)
    for begin in range(0, len(words), step := max(_WORDS_AT_ONCE // words.shape[1], 1)):
        part = words[begin : begin + step]
        keyed = np.tile(key, (len(part), 1))
        keyed[:, : words.shape[1]] += part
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

    def _checksums(self, numbers: Offsets, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        slots, indices = np.divmod(numbers, self._records)
        return np.asarray(hash_records(words, self.key) + self.stamps[slots] + indices.astype(np.uint32))

    def read(self, offsets: Offsets, size: int) -> NDArray[np.uint8]:
        """[offsets, size]. Each span is whole records, or the same part of one record."""
        firsts, skipped = np.divmod(offsets.astype(np.int64), self._record_bytes)
        count, stride = -(-size // self._record_bytes), self._record_bytes + CHECKSUM_BYTES
        numbers = (firsts[:, None] + np.arange(count)).ravel()
        stored = self._file.read(numbers * stride, stride)
        words = stored.view(np.uint32)
        if not np.array_equal(self._checksums(numbers, words[:, :-1]), words[:, -1]):
            raise self._file.unreadable("it does not match its checksums, so something else has changed it")
        begin = int(skipped.max(initial=0))
        data = stored[:, begin : min(begin + size, self._record_bytes)]
        return np.ascontiguousarray(data).reshape(len(offsets), size)

    def write(self, offsets: Offsets, rows: NDArray[np.uint8]) -> None:
        """Writes whole blocks."""
        slots = offsets.astype(np.int64) // (self._records * self._record_bytes)
        numbers = (slots[:, None] * self._records + np.arange(self._records)).ravel()
        self.stamps[slots] = self._random_words(len(slots))
        words = np.ascontiguousarray(rows).view(np.uint32).reshape(len(numbers), -1)
        stored = np.column_stack([words, self._checksums(numbers, words)]).view(np.uint8)
        self._file.write(numbers * stored.shape[1], stored)
