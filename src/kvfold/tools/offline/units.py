"""Weights that are read together, and the two buffers that they pass through."""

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


class Unit:
    """A decoder layer's matrices, or some rows of the output layer's."""

    def __init__(self, weights: list[Weight], dtypes: list[torch.dtype]) -> None:
        """`dtypes` are what the model needs each in."""
        self.weights, self._dtypes = weights, dtypes
        *self.offsets, self.nbytes = itertools.accumulate(
            (-(-own.nbytes // _ALIGNMENT) * _ALIGNMENT for own in weights), initial=0
        )
        changed = [(own, dtype) for own, dtype in zip(weights, dtypes, strict=True) if dtype != own.dtype]
        self.cast_bytes = sum(own.nbytes // own.dtype.itemsize * dtype.itemsize for own, dtype in changed)
        """What casting makes for as long as it is in use."""
        self.held: Tensor | None = None
        """Its bytes, unless it is on disk."""

    def tensors(self, data: Tensor) -> list[Tensor]:
        every = zip(self.weights, self.offsets, self._dtypes, strict=True)
        return [weight.view(data[offset:]).to(dtype) for weight, offset, dtype in every]


def _allocate(size: int, device: torch.device, *, is_pinned: bool = False) -> Tensor:
    with torch.inference_mode(False):
        if device.type != "cpu" or is_pinned:
            return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=is_pinned)
        # Not from the heap, which might keep it once it is freed.
        return torch.frombuffer(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


class Streamer:
    """Units are used in turn, and while one is, a thread brings the next that is not on the device."""

    def __init__(self, units: list[Unit], checkpoint: Checkpoint, device: torch.device) -> None:
        self.units, self._checkpoint, self._device = units, checkpoint, device
        self.unit_bytes, self._is_gpu = max(own.nbytes for own in units), device.type != "cpu"
        self._buffers: list[Tensor] = []
        self._staging: Tensor | None = None
        self._coming: tuple[Unit, Future[None]] | None = None
        self._thread = ThreadPoolExecutor(1, "kvfold-weights")
        self.looks_ahead = False

    def place(self, counts: dict[MemoryTier, int]) -> None:
        """Keeps so many units on the device and in RAM, spread evenly so that the others' reads have time."""
        self._settle()
        self._buffers, self.looks_ahead, left = [], True, list(self.units)
        for tier, device in ((MemoryTier.device, self._device), (MemoryTier.ram, torch.device("cpu"))):
            chosen = [left[place * len(left) // counts[tier]] for place in range(counts.get(tier, 0))]
            for unit in chosen:
                held = _allocate(unit.nbytes, device, is_pinned=self._is_gpu and tier == MemoryTier.ram)
                self._fill(unit, held, None)
                unit.held = held
                left.remove(unit)

    def _is_at_hand(self, unit: Unit) -> bool:
        return unit.held is not None and unit.held.device == self._device

    @contextlib.contextmanager
    def using(self, unit: Unit) -> Iterator[list[Tensor]]:
        if self._is_at_hand(unit):
            assert unit.held is not None
            yield unit.tensors(unit.held)
            return
        if not self._coming or self._coming[0] is not unit:
            self._bring(unit)
        self._settle()
        data = self._buffers[0]
        if self.looks_ahead:
            place = self.units.index(unit) + 1
            self._buffers.reverse()
            self._bring(next(own for own in self.units[place:] + self.units[:place] if not self._is_at_hand(own)))
        yield unit.tensors(data)

    def _bring(self, unit: Unit) -> None:
        """Into the first buffer, once the device has finished with it."""
        self._settle()
        self._buffers = self._buffers or [_allocate(self.unit_bytes, self._device) for _ in range(2)]
        self._coming = unit, self._thread.submit(self._fill, unit, self._buffers[0], copies.mark(self._device))

    def _settle(self) -> None:
        coming, self._coming = self._coming, None
        if coming:
            coming[1].result()

    def _fill(self, unit: Unit, target: Tensor, after: copies.Mark) -> None:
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
        self._coming, self._buffers = None, []
