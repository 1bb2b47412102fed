"""Swaps a preempted request's cache out and back in, and measures the cost for comparison with recomputing."""

import io
import os
import tempfile
import time
import warnings
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.serialization import export_state, import_state
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.timing import Rate
from kvfold.paging.spill_dirs import SpillDirs, checked_directories
from kvfold.utils import archive
from kvfold.utils.archive import Archive, Array
from kvfold.utils.errors import DamagedError, SpillError

_TRIAL_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Swapped:
    file: BinaryIO
    tokens: int
    nbytes: int
    """The bytes that the cache had in the pool. `size` is those of the file."""
    size: int
    seconds: float


class Swap:
    """Swaps to an unnamed file for a model on the CPU, and to RAM for one on an accelerator."""

    def __init__(self, kv_manager: KVCacheManager, spill_dirs: SpillDirs, capacity: int) -> None:
        self.kv_manager, self._capacity, self._turn = kv_manager, capacity, 0
        self._swapped: list[Swapped] = []
        on_cpu = any(pool.device.type == "cpu" for pool in kv_manager.pools)
        self._directories = checked_directories(spill_dirs) if on_cpu else []
        self._fixed_seconds, self._rate = 0.0, Rate()

    def calibrate(self, small: PagedKVCache) -> None:
        """Measure a swap's fixed cost with a nearly empty cache, and its cost per byte with a trial file."""
        began = time.perf_counter()
        if swapped := self.swap_out(small):
            self.swap_in(swapped)
            self._fixed_seconds, self._rate, began = time.perf_counter() - began, Rate(), time.perf_counter()
            with self._open() as file:
                archive.write(file, "swap", {}, {"trial": np.zeros(_TRIAL_BYTES, np.uint8)})
                _archive(file).verify()
            self._rate.add(time.perf_counter() - began, _TRIAL_BYTES)

    def seconds_for(self, size: int) -> float:
        """Return the expected seconds to swap this many bytes out and back in."""
        return self._fixed_seconds + self._rate.of(size)

    def _open(self) -> BinaryIO:
        if not self._directories:
            return io.BytesIO()
        self._turn += 1
        return tempfile.TemporaryFile(prefix="kvfold-", dir=self._directories[self._turn % len(self._directories)])

    def swap_out(self, kv_cache: PagedKVCache) -> Swapped | None:
        """Write the cache out. Returns None if it would exceed the cap or, with a warning, cannot be written."""
        began, tokens = time.perf_counter(), kv_cache.padding_mask.length
        self._swapped = [swapped for swapped in self._swapped if not swapped.file.closed]
        room = self._capacity - sum(swapped.size for swapped in self._swapped)
        if kv_cache.nbytes + kv_cache.offloaded_bytes > room:
            return None
        try:
            file = self._open()
            archive.write(file, "swap", {"tokens": tokens, "shifted": False}, export_state(kv_cache))
            size = file.seek(0, os.SEEK_END)
        except (OSError, SpillError) as error:
            _warn(error)
            return None
        if size > room:
            file.close()
            return None
        self._swapped.append(Swapped(file, tokens, kv_cache.nbytes, size, time.perf_counter() - began))
        return self._swapped[-1]

    def swap_in(self, swapped: Swapped) -> PagedKVCache | None:
        """Read the cache back and close its file. Returns None, with a warning, if it cannot be read."""
        began, kv_cache = time.perf_counter(), self.kv_manager.empty(swapped.tokens)
        try:
            with swapped.file:
                import_state(kv_cache, _archive(swapped.file))
        except (OSError, SpillError, DamagedError) as error:
            _warn(error)
            return None
        self._rate.add(max(swapped.seconds + time.perf_counter() - began - self._fixed_seconds, 0), swapped.size)
        return kv_cache


def _archive(file: BinaryIO) -> Archive:
    def fetch(offset: int, count: int) -> Array:
        file.seek(offset)
        return np.frombuffer(file.read(count), np.uint8)

    return Archive("A swap file", file.seek(0, os.SEEK_END), fetch)


def _warn(error: Exception) -> None:
    cause = (error.strerror if isinstance(error, OSError) else str(error)) or type(error).__name__
    warnings.warn(f"Cannot swap a request, so it is computed again: {cause.rstrip('.')}.", RuntimeWarning, stacklevel=2)
