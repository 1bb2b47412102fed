"""Page tables as a GPU's kernels take them: on the device, and with addresses in place of ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import Layout
from kvfold.paging.offload_segment import HostMemory, OffloadedSlab
from kvfold.paging.pool import SLOT_BITS, Pool
from kvfold.paging.slab import Slab

OFFLOADED_BIT = 1
"""Set in an offloaded page's address. The other bits are 0 unless the page is in pinned RAM."""


def _base_and_stride(slab: Slab | OffloadedSlab | None) -> tuple[int, int]:
    """Return the address of the slab's first page, and the bytes from one page to the next."""
    if isinstance(slab, Slab):
        return slab.data.data_ptr(), slab.page.nbytes
    if slab and isinstance(slab.backing, HostMemory):
        return slab.backing.address + slab.offset + OFFLOADED_BIT, slab.block.nbytes
    return OFFLOADED_BIT, 0


def addresses_of(pool: Pool, pages: Indices) -> Tensor:
    """Return the int64 address of each page id or `NO_PAGE`, on the pool's device."""
    by_slab = np.array([*map(_base_and_stride, pool.slabs), _base_and_stride(None)], np.int64)
    if pages.size < 1 << 14:
        base, stride = by_slab[pages >> SLOT_BITS].T
        return on_device(base + (pages & (1 << SLOT_BITS) - 1) * stride, pool.device)
    ids = on_device(pages, pool.device)  # a whole table is converted there, which spares the host milliseconds
    bases, strides = on_device(by_slab, pool.device)[(ids >> SLOT_BITS).long()].unbind(1)
    return bases + (ids & (1 << SLOT_BITS) - 1) * strides


@dataclass(frozen=True)
class Mirror:
    """A page table's copy on the device. It is sent on first use, and is valid until the table changes."""

    pool: Pool
    layout: Layout
    pages: Indices

    @cached_property
    def addresses(self) -> Tensor:
        with torch.inference_mode(False):
            return addresses_of(self.pool, self.pages)

    @cached_property
    def offloaded_slabs(self) -> list[OffloadedSlab]:
        if not self.pool.offload_segments:
            return []
        present = np.bincount(self.pages[self.pages >= 0] >> SLOT_BITS).nonzero()[0].tolist()
        return [slab for number in present if isinstance(slab := self.pool.slabs[number], OffloadedSlab)]

    @property
    def has_files(self) -> bool:
        return any(slab.backing.place == "file" for slab in self.offloaded_slabs)
