"""Splits weights, cache and activations over the tiers by FlexGen's linear program, in whole units. No torch."""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp

Vector = NDArray[np.float64]
Curve = list[tuple[int, float]]
"""Seconds by the number of rows."""

_CHUNKS = 16, 64, 128, 256, 512
_MOST_ROWS = 256
_MOST_MICRO_BATCHES = 64
_TIE = 1e-6  # seconds, by which a further tier loses when nothing else tells them apart


class MemoryTier(enum.StrEnum):
    device = "device"
    ram = "ram"
    disk = "disk"


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt: float
    """Tokens, on average, as is `reply`."""
    reply: float
    cache_bytes: int
    """The most that a sequence can need, on average."""
    largest_cache_bytes: int
    usual_cache_bytes: int = 0
    """On average, where replies without a limit are of the usual length. An engine can preempt those that go on."""


@dataclass(frozen=True)
class Sizes:
    """In bytes. What is *working* lies where the model computes."""

    units: int
    unit: int
    """The largest."""
    weights: int
    fixed_ram: int
    fixed_working: int
    hidden: int
    """One token's activations between two layers."""
    token_working: int
    """For each token of the micro-batch that is running."""
    row_working: int
    """For each sequence of the block."""
    storing: int
    """For each sequence of the micro-batch that is storing its new tokens."""
    spare_cache: int
    """For each micro-batch."""
    layers: int


@dataclass(frozen=True)
class CacheSpeed:
    """Seconds in attention and in storing, through all layers."""

    step: float
    row: float
    prompt_token: float


@dataclass(frozen=True)
class Speeds:
    layers: Curve
    head: Curve
    """With sampling."""
    cache: dict[MemoryTier, CacheSpeed]
    parking: dict[MemoryTier, float]
    """Seconds for a byte of activations to go there and back."""
    read: float
    """Seconds for a byte of weights, as are the next two."""
    read_busy: float
    """Those of them that take a core from the model."""
    link: float


@dataclass(frozen=True)
class Shape:
    rows: int
    """Of a micro-batch."""
    batches: int
    tokens: int
    """The most that a micro-batch takes in a step."""


@dataclass(frozen=True)
class Placement:
    rows: int
    tokens: int
    weights: dict[MemoryTier, int]
    """Units."""
    cache: dict[MemoryTier, int]
    """Micro-batches, as for `activations`."""
    activations: dict[MemoryTier, int]
    cache_bytes: int
    """What a micro-batch's cache may take, unless it is on disk."""
    bytes: dict[MemoryTier, int]
    seconds: float


def _at(curve: Curve, rows: float) -> float:
    counts, seconds = zip(*curve, strict=True)
    return float(np.interp(rows, counts, seconds)) * max(rows / counts[-1], 1)


def _on(kind: int, tier: MemoryTier) -> Vector:
    """Picks the count of weights (0), caches (1) or activations (2) in a tier. A tenth variable is a constant 1."""
    return np.array(np.eye(10)[3 * kind + list(MemoryTier).index(tier)], np.float64)


_ONE: Vector = np.eye(10)[9]


class Program:
    """For one shape. Every size and time is linear in the counts."""

    def __init__(
        self, shape: Shape, work: Workload, sizes: Sizes, *, has_gpu: bool, cache_tiers: list[MemoryTier]
    ) -> None:
        self.shape, self._work, self._sizes, self._has_gpu = shape, work, sizes, has_gpu
        self.totals = sizes.units, shape.batches, shape.batches
        self.cache_bytes = shape.rows * work.cache_bytes
        tiers = [own for own in MemoryTier if has_gpu or own != MemoryTier.device]
        allowed = tiers, cache_tiers, tiers
        self.most = np.array(
            [total * (tier in own) for total, own in zip(self.totals, allowed, strict=True) for tier in MemoryTier],
            float,
        )
        self.least = np.zeros(9)
        if work.largest_cache_bytes > self.cache_bytes:
            if MemoryTier.disk in cache_tiers:
                self.least += _on(1, MemoryTier.disk)[:9]
            else:
                self.cache_bytes = work.largest_cache_bytes

    def bytes_in(self, tier: MemoryTier) -> Vector:
        shape, sizes = self.shape, self._sizes
        # A pool keeps up to an eighth more than it uses.
        size: Vector = _on(0, tier) * sizes.unit + _on(1, tier) * (self.cache_bytes + sizes.spare_cache) * 9 / 8
        size += _on(2, tier) * shape.tokens * sizes.hidden + _ONE * sizes.fixed_ram * (tier == MemoryTier.ram)
        if tier == (MemoryTier.device if self._has_gpu else MemoryTier.ram):
            size += _ONE * (
                sizes.fixed_working
                + shape.tokens * sizes.token_working
                + shape.rows * shape.batches * sizes.row_working
            )
        return size + _ONE * shape.rows * sizes.storing * (
            tier == MemoryTier.ram or (tier == MemoryTier.device and self._has_gpu)
        )

    def phases(self, speeds: Speeds) -> list[tuple[float, list[Vector]]]:
        """For prefill and decoding: the job's steps, and what overlaps in one: computing, the disk, and the link."""
        shape, work, sizes = self.shape, self._work, self._sizes
        blocks, unit = math.ceil(work.sequences / (shape.rows * shape.batches)), sizes.weights / sizes.units
        rows = work.sequences / blocks / shape.batches
        reading = math.ceil(rows * work.prompt / shape.tokens)
        found = []
        for steps, tokens, is_prompt in ((reading, rows * work.prompt / reading, True), (work.reply - 1, rows, False)):
            logits = shape.batches * (rows / reading if is_prompt else rows)
            busy = _ONE * (shape.batches * _at(speeds.layers, tokens) + _at(speeds.head, logits) * min(logits, 1))
            for tier, own in speeds.cache.items():
                busy += _on(1, tier) * (own.step + tokens * (own.prompt_token if is_prompt else own.row))
            for tier, seconds in speeds.parking.items():
                busy += _on(2, tier) * tokens * sizes.hidden * sizes.layers * seconds
            from_disk = _on(0, MemoryTier.disk) * unit
            sent = (from_disk + _on(0, MemoryTier.ram) * unit) * speeds.link
            found.append(
                (blocks * max(steps, 0), [busy + from_disk * speeds.read_busy, from_disk * speeds.read + sent, sent])
            )
        return found

    def seconds(self, counts: Vector, speeds: Speeds) -> float:
        return sum(
            steps * max(float(own @ np.append(counts, 1)) for own in terms) for steps, terms in self.phases(speeds)
        )

    def fits(self, counts: Vector, limits: dict[MemoryTier, int]) -> bool:
        return all(self.bytes_in(tier) @ np.append(counts, 1) <= most for tier, most in limits.items())

    def furthest(self) -> Vector:
        """The counts that take the least memory."""
        counts = np.zeros((3, 3))
        for kind, most in enumerate(self.most.reshape(3, 3)):
            counts[kind, np.flatnonzero(most)[-1]] = self.totals[kind]
        return counts.ravel()

    def solve(self, speeds: Speeds, limits: dict[MemoryTier, int]) -> Vector | None:
        """The counts with the least time. Two more variables are the times of a step, which no term may exceed."""
        phases, scale = self.phases(speeds), 1 / self._sizes.unit
        rows = [np.append(np.repeat(np.arange(3) == kind, 3), [0, 0]) for kind in range(3)]
        bounds = [(float(own), float(own)) for own in self.totals]
        for tier, most in limits.items():
            size = self.bytes_in(tier)
            rows.append(np.append(size[:9] * scale, [0, 0]))
            bounds.append((-math.inf, (most - size[9]) * scale))
        for phase, (_, terms) in enumerate(phases):
            rows += [np.append(own[:9], -np.eye(2)[phase]) for own in terms]
            bounds += [(-math.inf, -own[9]) for own in terms]
        result = milp(
            np.append(np.tile(np.arange(3), 3) * _TIE, [steps for steps, _ in phases]),
            constraints=LinearConstraint(np.array(rows, float), *np.array(bounds).T),
            integrality=[1] * 9 + [0, 0],
            bounds=Bounds(np.append(self.least, [0, 0]), np.append(self.most, [math.inf] * 2)),
            options={"mip_rel_gap": 1e-9},
        )
        counts: Vector | None = result.x[:9].round() if result.success else None
        return counts

    def placement(self, counts: Vector, speeds: Speeds) -> Placement:
        weights, cache, activations = (
            dict(zip(MemoryTier, own, strict=True)) for own in counts.astype(int).reshape(3, 3).tolist()
        )
        sizes = {tier: math.ceil(self.bytes_in(tier) @ np.append(counts, 1)) for tier in MemoryTier}
        own = self.shape
        return Placement(
            own.rows, own.tokens, weights, cache, activations, self.cache_bytes, sizes, self.seconds(counts, speeds)
        )


def shapes(work: Workload, rows: int | None = None, batches: int | None = None) -> Iterator[Shape]:
    """The outer search. `rows` and `batches` fix either."""
    doubled = {size for power in range(9) for size in (1 << power, 3 << power)}
    for count in (
        [batches] if batches else sorted(own for own in doubled if own <= min(_MOST_MICRO_BATCHES, work.sequences))
    ):
        # Blocks of one size, so that the last is not nearly empty.
        each = math.ceil(work.sequences / count)
        sizes = {math.ceil(each / math.ceil(each / own)) for own in doubled if own <= _MOST_ROWS}
        for size, chunk in itertools.product([rows] if rows else sorted(sizes), _CHUNKS):
            if size <= chunk or chunk == _CHUNKS[-1]:
                yield Shape(size, count, max(chunk, size))


def best_placement(programs: list[Program], speeds: Speeds, limits: dict[MemoryTier, int]) -> Placement:
    """Each of the programs has some placement that fits."""

    def bound(program: Program) -> float:
        """With each kind where it computes fastest."""
        return sum(
            steps
            * (
                terms[0][9]
                + sum(
                    total * own[most > 0].min()
                    for total, own, most in zip(
                        program.totals, terms[0][:9].reshape(3, 3), program.most.reshape(3, 3), strict=True
                    )
                )
            )
            for steps, terms in program.phases(speeds)
        )

    best = programs[0].placement(programs[0].furthest(), speeds)
    for least, program in sorted(((bound(own), own) for own in programs), key=lambda own: own[0]):
        if least >= best.seconds:
            break
        if (counts := program.solve(speeds, limits)) is not None and program.seconds(counts, speeds) < best.seconds:
            best = program.placement(counts, speeds)
    return best
