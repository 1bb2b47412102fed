"""Streams weights from disk or RAM to the device, a unit at a time, through two buffers."""

import contextlib
import itertools
import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from kvfold.tools.offline.checkpoint import Checkpoint, Weight
from kvfold.tools.offline.placement import MemoryTier
from kvfold.utils.devices import copies

_ALIGNMENT = 256


class WeightUnit:
    """Weights that are read together: a decoder layer's matrices, or some rows of the LM head."""

    def __init__(self, weights: list[Weight], dtypes: list[torch.dtype]) -> None:
        """`dtypes` has the dtype in which the model needs each weight."""
        self.weights, self._dtypes = weights, dtypes
        *self.offsets, self.nbytes = itertools.accumulate(
            (-(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT for weight in weights), initial=0
        )
        changed = [(weight, dtype) for weight, dtype in zip(weights, dtypes, strict=True) if dtype != weight.dtype]
        self.cast_bytes = sum(weight.nbytes // weight.dtype.itemsize * dtype.itemsize for weight, dtype in changed)
        """The size of the cast copies that exist while the unit is in use."""
        self.held: Tensor | None = None
        """The unit's bytes, or None if it is on disk."""

    def tensors(self, data: Tensor) -> list[Tensor]:
        entries = zip(self.weights, self.offsets, self._dtypes, strict=True)
        return [weight.view(data[offset:]).to(dtype) for weight, offset, dtype in entries]


def _allocate(size: int, device: torch.device, *, is_pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        if device.type != "cpu" or is_pinned:
            return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=is_pinned)
        # Not from the heap, which might keep it once it is freed.
        return torch.frombuffer(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class WeightStreamer:
    """Provides the units in turn. While one is in use, a thread prefetches the next that is not on the device."""

    def __init__(self, units: list[WeightUnit], checkpoint: Checkpoint, device: torch.device) -> None:
        self.units, self._checkpoint, self._device = units, checkpoint, device
        self.unit_bytes, self._is_gpu = max(unit.nbytes for unit in units), device.type != "cpu"
        self._buffers: list[Tensor] = []
        self._staging: Tensor | None = None
        self._prefetch: tuple[WeightUnit, Future[None]] | None = None
        self._thread = ThreadPoolExecutor(1, "kvfold-weights")
        self.looks_ahead = False

    def place(self, counts: dict[MemoryTier, int]) -> None:
        """Load `counts` units onto the device and into RAM, spread evenly so that reading the others has time."""
        self._await_prefetch()
        self._buffers, self.looks_ahead, left = [], True, list(self.units)
        for tier, device in ((MemoryTier.device, self._device), (MemoryTier.ram, torch.device("cpu"))):
            chosen = [left[place * len(left) // counts[tier]] for place in range(counts.get(tier, 0))]
            for unit in chosen:
                held = _allocate(unit.nbytes, device, is_pinned=self._is_gpu and tier == MemoryTier.ram)
                self._fill(unit, held, None)
                unit.held = held
                left.remove(unit)

    def _is_on_device(self, unit: WeightUnit) -> bool:
        return unit.held is not None and unit.held.device == self._device

    @contextlib.contextmanager
    def using(self, unit: WeightUnit) -> Iterator[list[Tensor]]:
        """Yield a unit's tensors on the device. They are valid only within the block."""
        if self._is_on_device(unit):
            assert unit.held is not None
            yield unit.tensors(unit.held)
            return
        if not self._prefetch or self._prefetch[0] is not unit:
            self._start_prefetch(unit)
        self._await_prefetch()
        data = self._buffers[0]
        if self.looks_ahead:
            place = self.units.index(unit) + 1
            self._buffers.reverse()
            self._start_prefetch(
                next(
                    upcoming for upcoming in self.units[place:] + self.units[:place] if not self._is_on_device(upcoming)
                )
            )
        yield unit.tensors(data)

    def _start_prefetch(self, unit: WeightUnit) -> None:
        """Start loading a unit into the first buffer, after the device has finished with that buffer."""
        self._await_prefetch()
        self._buffers = self._buffers or [_allocate(self.unit_bytes, self._device) for _ in range(2)]
        self._prefetch = unit, self._thread.submit(self._fill, unit, self._buffers[0], copies.mark(self._device))

    def _await_prefetch(self) -> None:
        prefetch, self._prefetch = self._prefetch, None
        if prefetch:
            prefetch[1].result()

    def _fill(self, unit: WeightUnit, target: Tensor, after: copies.Mark) -> None:
        source = unit.held
        if source is None:
            if not target.is_cpu and self._staging is None:
                self._staging = _allocate(self.unit_bytes, torch.device("cpu"), is_pinned=True)
            source = target if target.is_cpu else self._staging
            assert source is not None
            for weight, offset in zip(unit.weights, unit.offsets, strict=True):
                self._checkpoint.read_into(weight, source.numpy()[offset:])
        if source is not target:
            with copies.copying(self._device, after):
                target[: unit.nbytes].copy_(source[: unit.nbytes], non_blocking=True)
            copies.finish(copies.copies_so_far(self._device))

    def close(self) -> None:
        self._thread.shutdown()
        self._prefetch, self._buffers = None, []
