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
from kvfold.tools.offline import heap
from kvfold.tools.offline.placement import MemoryTier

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
        """It holds none."""

    def unmap(self) -> None:
        assert self._mapping is not None
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def advise(self, advice: str, spans: list[list[int]]) -> None:
        for begin, end in spans if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(self.file.fileno(), begin, end - begin, getattr(os, advice))


class FilePool(Pool):
    """Its pages lie in mapped files, so every recipe can attend to them where they are."""

    def __init__(self, directories: list[Path]) -> None:
        super().__init__(CPU)
        self._directories = directories

    def _make_slab(self, page: PageFormat, needed: int, held: int) -> Slab:
        count = min(max(needed, held // 2, _LEAST_FILE_BYTES // page.nbytes), 1 << SLOT_BITS)
        return _FileSlab(page, count, self._directories[len(self.slabs) % len(self._directories)])

    def files(self) -> list[_FileSlab]:
        return [own for own in self.slabs if isinstance(own, _FileSlab)]

    def spans(self, pages: Indices) -> list[tuple[_FileSlab, list[list[int]]]]:
        found = []
        for slab, _, slots in self.by_slab(pages):
            assert isinstance(slab, _FileSlab)
            begins = np.unique(slots).astype(np.int64) * slab.page.nbytes
            breaks = np.flatnonzero(np.diff(begins) > slab.page.nbytes + _MERGED_GAP)
            ends = begins[np.append(breaks, -1)] + slab.page.nbytes
            found.append((slab, np.stack([begins[np.append(0, breaks + 1)], ends], axis=1).tolist()))
        return found


class MicroBatchStorage:
    """Makes each tier's caches. Attention runs where a cache is: on the CPU, unless that is a GPU."""

    def __init__(self, caches: KVCacheManager, directories: list[Path], *, drops_pages: bool) -> None:
        self.caches, self.directories, self.drops_pages = caches, directories, drops_pages
        self.is_cold = drops_pages
        """Whether the system's cache is unlikely to hold the files."""
        self.heap_limit = sys.maxsize
        self._on_cpu = kv_config = caches.kv_config
        self.tiers, self._thread = [MemoryTier.ram, MemoryTier.disk], ThreadPoolExecutor(1, "kvfold-cache")
        if (spec := kv_config.spec).is_on_gpu:
            # Latent attention would need its layers' weights on the CPU too.
            self.tiers = [MemoryTier.device] if spec.latents else list(MemoryTier)
            layers = {layer: dataclasses.replace(own, device=CPU) for layer, own in spec.layers.items()}
            if not spec.latents:
                on_cpu = dataclasses.replace(spec, layers=layers)
                self._on_cpu = KVCacheConfig.of(caches.model, caches.recipe, None, kv_config.calibration, on_cpu)

    def caches_in(self, tier: MemoryTier) -> KVCacheManager:
        """With pools of their own."""
        other, homes = copy.copy(self.caches), None
        if tier != MemoryTier.device:
            other.kv_config, homes = self._on_cpu, self._on_cpu.make_pools()
        if homes and tier == MemoryTier.disk:
            homes = {key: (FilePool(self.directories), offload_backend) for key, (_, offload_backend) in homes.items()}
        other.renew(homes)
        return other

    def fetch(self, kv_cache: PagedKVCache, layer: int) -> None:
        """Begins to bring a layer's pages from the disk."""
        route = kv_cache.kv_config.grouping.layer_mappings.get(layer)
        if self.is_cold and route and route.stored_with[0] in kv_cache.places:
            group, place = kv_cache.places[route.stored_with[0]]
            heads = kv_cache.groups[group]
            if isinstance(pool := heads.keys.pool, FilePool):
                pages = np.concatenate([own.table[heads.numbers(place)].ravel() for own in (heads.keys, heads.values)])
                for slab, spans in pool.spans(pages[pages >= 0]):
                    self._thread.submit(slab.advise, "POSIX_FADV_WILLNEED", spans)

    def release(self, caches: KVCacheManager, *, ends_step: bool = False) -> None:
        """Takes the files' pages out of the process again, and what a layer has left on the heap."""
        heap.trim(self.heap_limit)
        for slab in (slab for pool in caches.pools if isinstance(pool, FilePool) for slab in pool.files()):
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
