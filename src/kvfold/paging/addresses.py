"""Page tables as a GPU's kernels take them: on the device, and with addresses in place of ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import Layout
from kvfold.paging.offload_segment import OffloadedSlab
from kvfold.paging.pinned import HostMemory
from kvfold.paging.pool import SLOT_BITS, Pool
from kvfold.paging.slab import Slab

FAR = 1
"""Added to a far page's address. Unless the page is in pinned RAM, that is all of it."""


def _place(slab: Slab | OffloadedSlab | None) -> tuple[int, int]:
    """The address of its first page, and the step to the next."""
    if isinstance(slab, Slab):
        return slab.data.data_ptr(), slab.page.nbytes
    if slab and isinstance(slab.backing, HostMemory):
        return slab.backing.address + slab.offset + FAR, slab.block.nbytes
    return FAR, 0


def addresses_of(pool: Pool, pages: Indices) -> Tensor:
    """int64, for page ids or `NO_PAGE`."""
    places = np.array([*map(_place, pool.slabs), _place(None)], np.int64)
    if pages.size < 1 << 14:
        first, step = places[pages >> SLOT_BITS].T
        return on_device(first + (pages & (1 << SLOT_BITS) - 1) * step, pool.device)
    ids = on_device(pages, pool.device)  # a whole table is converted there, which spares the host milliseconds
    firsts, steps = on_device(places, pool.device)[(ids >> SLOT_BITS).long()].unbind(1)
    return firsts + (ids & (1 << SLOT_BITS) - 1) * steps


@dataclass(frozen=True)
class Mirror:
    """Of a stream's table. It is sent when first asked for, and serves until a page is added, copied or dropped."""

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
