"""Where a micro-batch keeps its cache, and its activations between two layers."""

import copy
import dataclasses
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import PageFormat
from kvfold.paging.pool import SLOT_BITS, Pool
from kvfold.paging.slab import Slab
from kvfold.paging.spill_file import SpillFile
from kvfold.tools.offline.placement import MemoryTier
from kvfold.utils import heap

_LEAST_FILE_BYTES = 8 << 20
_MERGED_GAP = 64 << 10
_START = np.zeros(1, np.int64)
CPU = torch.device("cpu")


class _FileSlab(Slab):
    def __init__(self, page: PageFormat, count: int, directory: Path) -> None:
        self.file = SpillFile(directory)
        super().__init__(page, count, CPU)

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        self.file.reserve(size)
        self._mapping = mmap.mmap(self.file.fileno(), size)
        return torch.frombuffer(self._mapping, dtype=torch.uint8)

    def return_free_memory(self) -> None:
        """Do nothing, as a mapped file holds no anonymous memory."""

    def unmap(self) -> None:
        assert self._mapping is not None
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def advise(self, advice: str, spans: list[list[int]]) -> None:
        for begin, end in spans if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(self.file.fileno(), begin, end - begin, getattr(os, advice))


class FilePool(Pool):
    """A pool whose pages lie in mapped files, so that every recipe can attend to them in place."""

    def __init__(self, directories: list[Path]) -> None:
        super().__init__(CPU)
        self._directories = directories

    def _make_slab(self, page: PageFormat, needed: int, held: int) -> Slab:
        count = min(max(needed, held // 2, _LEAST_FILE_BYTES // page.nbytes), 1 << SLOT_BITS)
        return _FileSlab(page, count, self._directories[len(self.slabs) % len(self._directories)])

    def files(self) -> list[_FileSlab]:
        return [slab for slab in self.slabs if isinstance(slab, _FileSlab)]

    def spans(self, pages: Indices) -> list[tuple[_FileSlab, list[list[int]]]]:
        """Return the byte ranges of these pages in each file, with nearby ranges merged."""
        spans = []
        for slab, _, slots in self.by_slab(pages):
            assert isinstance(slab, _FileSlab)
            begins = np.unique(slots).astype(np.int64) * slab.page.nbytes
            breaks = np.flatnonzero(np.diff(begins) > slab.page.nbytes + _MERGED_GAP)
            ends = begins[np.append(breaks, -1)] + slab.page.nbytes
            spans.append((slab, np.stack([begins[np.append(0, breaks + 1)], ends], axis=1).tolist()))
        return spans


class MicroBatchStorage:
    """Makes the KV cache managers of each tier. Attention runs on the CPU, unless the cache is on a GPU."""

    def __init__(self, kv_manager: KVCacheManager, directories: list[Path], *, drops_pages: bool) -> None:
        self.kv_manager, self.directories, self.drops_pages = kv_manager, directories, drops_pages
        self.is_cold = drops_pages
        """Whether the OS page cache is unlikely to hold the files."""
        self.heap_limit = sys.maxsize
        self._on_cpu = kv_config = kv_manager.kv_config
        self.tiers, self._thread = [MemoryTier.ram, MemoryTier.disk], ThreadPoolExecutor(1, "kvfold-cache")
        if (spec := kv_config.spec).is_on_gpu:
            # Latent attention would need its layers' weights on the CPU too.
            self.tiers = [MemoryTier.device] if spec.latents else list(MemoryTier)
            layers = {layer: dataclasses.replace(layer_spec, device=CPU) for layer, layer_spec in spec.layers.items()}
            if not spec.latents:
                on_cpu = dataclasses.replace(spec, layers=layers)
                self._on_cpu = KVCacheConfig.of(
                    kv_manager.model, kv_manager.recipe, None, kv_config.calibration, on_cpu
                )

    def kv_manager_in(self, tier: MemoryTier) -> KVCacheManager:
        """Return a KV cache manager with new pools in this tier."""
        manager, pools = copy.copy(self.kv_manager), None
        if tier != MemoryTier.device:
            manager.kv_config, pools = self._on_cpu, self._on_cpu.make_pools()
        if pools and tier == MemoryTier.disk:
            pools = {key: (FilePool(self.directories), offload_backend) for key, (_, offload_backend) in pools.items()}
        manager.renew(pools)
        return manager

    def fetch(self, kv_cache: PagedKVCache, layer: int) -> None:
        """Start prefetching a layer's pages from disk."""
        mapping = kv_cache.kv_config.grouping.layer_mappings.get(layer)
        if self.is_cold and mapping and mapping.stored_with[0] in kv_cache.places:
            group, place = kv_cache.places[mapping.stored_with[0]]
            group_cache = kv_cache.groups[group]
            if isinstance(pool := group_cache.keys.pool, FilePool):
                pages = np.concatenate(
                    [
                        page_table.table[group_cache.head_ids(place)].ravel()
                        for page_table in (group_cache.keys, group_cache.values)
                    ]
                )
                for slab, spans in pool.spans(pages[pages >= 0]):
                    self._thread.submit(slab.advise, "POSIX_FADV_WILLNEED", spans)

    def release(self, kv_manager: KVCacheManager, *, ends_step: bool = False) -> None:
        """Unmap the files' pages, and trim what the last layer has left on the heap."""
        heap.trim(self.heap_limit)
        for slab in (slab for pool in kv_manager.pools if isinstance(pool, FilePool) for slab in pool.files()):
            slab.unmap()
            if ends_step and self.drops_pages:
                os.fdatasync(slab.file.fileno())  # or the pages that were written would stay
                slab.advise("POSIX_FADV_DONTNEED", [[0, 0]])

    def close(self) -> None:
        self._thread.shutdown()


class ActivationBuffer:
    """One micro-batch's hidden states, while the others have their turn in a layer."""

    def __init__(self, tier: MemoryTier, directories: list[Path]) -> None:
        self._tier, self._file = tier, SpillFile(directories[0]) if tier == MemoryTier.disk else None
        self._hidden: Tensor | None = None

    def put(self, hidden: Tensor) -> None:
        self._form = hidden.shape, hidden.dtype, hidden.device
        if self._file:
            self._file.write(_START, hidden.cpu().contiguous().view(1, -1).view(torch.uint8).numpy())
        else:
            self._hidden = hidden.cpu() if self._tier == MemoryTier.ram else hidden

    def take(self) -> Tensor:
        (shape, dtype, device), hidden, self._hidden = self._form, self._hidden, None
        if self._file:
            hidden = torch.from_numpy(self._file.read(_START, shape.numel() * dtype.itemsize)).view(dtype).view(shape)
        assert hidden is not None
        return hidden.to(device)
