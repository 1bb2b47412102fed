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
"""Pairs of a batch size and its seconds."""

_CHUNKS = 16, 64, 128, 256, 512
_MOST_ROWS = 256
_MOST_MICRO_BATCHES = 64
_TIE = 1e-6  # seconds added for each slower tier, to break ties


class MemoryTier(enum.StrEnum):
    device = "device"
    ram = "ram"
    disk = "disk"


@dataclass(frozen=True)
class Workload:
    sequences: int
    prompt: float
    """The mean tokens of a prompt. `output` is the same for outputs."""
    output: float
    cache_bytes: int
    """The mean over the sequences of the most KV bytes that each can need."""
    largest_cache_bytes: int
    usual_cache_bytes: int = 0
    """The mean KV bytes if outputs without a limit have the usual length. An engine can preempt longer ones."""


@dataclass(frozen=True)
class Sizes:
    """The sizes in bytes that a placement depends on. Working memory is on the device where the model computes."""

    units: int
    unit: int
    """The size of the largest weight unit."""
    weights: int
    fixed_ram: int
    fixed_working: int
    hidden: int
    """One token's activations between two layers."""
    token_working: int
    """The working memory for each token of the running micro-batch."""
    row_working: int
    """The working memory for each sequence of all micro-batches."""
    storing: int
    """The temporary memory for each sequence of the micro-batch that is writing its new KV."""
    spare_cache: int
    """The spare KV memory of each micro-batch."""
    layers: int


@dataclass(frozen=True)
class CacheSpeed:
    """The seconds of attention and KV writes over all layers: for a step, a decoded sequence and a prompt token."""

    step: float
    row: float
    prompt_token: float


@dataclass(frozen=True)
class Speeds:
    layers: Curve
    head: Curve
    """The LM head and sampling."""
    cache: dict[MemoryTier, CacheSpeed]
    activation_transfer: dict[MemoryTier, float]
    """The seconds to move a byte of activations to a tier and back."""
    read: float
    """The seconds to read a byte of weights from disk."""
    read_busy: float
    """The part of `read` that takes a core from the model."""
    link: float
    """The seconds to copy a byte of weights to the GPU."""


@dataclass(frozen=True)
class BlockShape:
    rows: int
    """The sequences of a micro-batch."""
    batches: int
    tokens: int
    """The most tokens of a micro-batch in one step."""


@dataclass(frozen=True)
class Placement:
    rows: int
    tokens: int
    weights: dict[MemoryTier, int]
    """The number of weight units in each tier."""
    cache: dict[MemoryTier, int]
    """The number of micro-batches whose KV cache is in each tier. `activations` counts in the same way."""
    activations: dict[MemoryTier, int]
    cache_bytes: int
    """The limit on a micro-batch's KV cache, unless it is on disk."""
    bytes: dict[MemoryTier, int]
    seconds: float


def _at(curve: Curve, rows: float) -> float:
    counts, seconds = zip(*curve, strict=True)
    return float(np.interp(rows, counts, seconds)) * max(rows / counts[-1], 1)


def _on(kind: int, tier: MemoryTier) -> Vector:
    """Return the unit vector of weights (0), caches (1) or activations (2) in a tier. The tenth entry is a constant."""
    return np.array(np.eye(10)[3 * kind + list(MemoryTier).index(tier)], np.float64)


_ONE: Vector = np.eye(10)[9]


class Program:
    """The linear program for one block shape. Its variables count the weight units and micro-batches in each tier."""

    def __init__(
        self, shape: BlockShape, workload: Workload, sizes: Sizes, *, has_gpu: bool, cache_tiers: list[MemoryTier]
    ) -> None:
        self.shape, self._workload, self._sizes, self._has_gpu = shape, workload, sizes, has_gpu
        self.totals = sizes.units, shape.batches, shape.batches
        self.cache_bytes = shape.rows * workload.cache_bytes
        tiers = [tier for tier in MemoryTier if has_gpu or tier != MemoryTier.device]
        allowed = tiers, cache_tiers, tiers
        self.most = np.array(
            [
                total * (tier in usable)
                for total, usable in zip(self.totals, allowed, strict=True)
                for tier in MemoryTier
            ],
            float,
        )
        self.least = np.zeros(9)
        if workload.largest_cache_bytes > self.cache_bytes:
            if MemoryTier.disk in cache_tiers:
                self.least += _on(1, MemoryTier.disk)[:9]
            else:
                self.cache_bytes = workload.largest_cache_bytes

    def bytes_in(self, tier: MemoryTier) -> Vector:
        """Return the coefficients of the bytes that a tier holds."""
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
        """For prefill and for decode, return the steps and the overlapping times of one: compute, disk and GPU link."""
        shape, workload, sizes = self.shape, self._workload, self._sizes
        blocks, unit = math.ceil(workload.sequences / (shape.rows * shape.batches)), sizes.weights / sizes.units
        rows = workload.sequences / blocks / shape.batches
        prefill_steps = math.ceil(rows * workload.prompt / shape.tokens)
        phases = []
        for steps, tokens, is_prefill in (
            (prefill_steps, rows * workload.prompt / prefill_steps, True),
            (workload.output - 1, rows, False),
        ):
            logits = shape.batches * (rows / prefill_steps if is_prefill else rows)
            busy = _ONE * (shape.batches * _at(speeds.layers, tokens) + _at(speeds.head, logits) * min(logits, 1))
            for tier, speed in speeds.cache.items():
                busy += _on(1, tier) * (speed.step + tokens * (speed.prompt_token if is_prefill else speed.row))
            for tier, seconds in speeds.activation_transfer.items():
                busy += _on(2, tier) * tokens * sizes.hidden * sizes.layers * seconds
            from_disk = _on(0, MemoryTier.disk) * unit
            sent = (from_disk + _on(0, MemoryTier.ram) * unit) * speeds.link
            phases.append(
                (blocks * max(steps, 0), [busy + from_disk * speeds.read_busy, from_disk * speeds.read + sent, sent])
            )
        return phases

    def seconds(self, counts: Vector, speeds: Speeds) -> float:
        return sum(
            steps * max(float(term @ np.append(counts, 1)) for term in terms) for steps, terms in self.phases(speeds)
        )

    def fits(self, counts: Vector, limits: dict[MemoryTier, int]) -> bool:
        return all(self.bytes_in(tier) @ np.append(counts, 1) <= most for tier, most in limits.items())

    def furthest(self) -> Vector:
        """Return the counts that take the least memory, with everything in its slowest tier."""
        counts = np.zeros((3, 3))
        for kind, most in enumerate(self.most.reshape(3, 3)):
            counts[kind, np.flatnonzero(most)[-1]] = self.totals[kind]
        return counts.ravel()

    def solve(self, speeds: Speeds, limits: dict[MemoryTier, int]) -> Vector | None:
        """Return the fastest counts within the limits, or None. Two more variables are the step times of the phases."""
        phases, scale = self.phases(speeds), 1 / self._sizes.unit
        rows = [np.append(np.repeat(np.arange(3) == kind, 3), [0, 0]) for kind in range(3)]
        bounds = [(float(total), float(total)) for total in self.totals]
        for tier, most in limits.items():
            size = self.bytes_in(tier)
            rows.append(np.append(size[:9] * scale, [0, 0]))
            bounds.append((-math.inf, (most - size[9]) * scale))
        for phase, (_, terms) in enumerate(phases):
            rows += [np.append(term[:9], -np.eye(2)[phase]) for term in terms]
            bounds += [(-math.inf, -term[9]) for term in terms]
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
            dict(zip(MemoryTier, row, strict=True)) for row in counts.astype(int).reshape(3, 3).tolist()
        )
        sizes = {tier: math.ceil(self.bytes_in(tier) @ np.append(counts, 1)) for tier in MemoryTier}
        shape = self.shape
        return Placement(
            shape.rows, shape.tokens, weights, cache, activations, self.cache_bytes, sizes, self.seconds(counts, speeds)
        )


def shapes(workload: Workload, rows: int | None = None, batches: int | None = None) -> Iterator[BlockShape]:
    """Yield the block shapes to try. `rows` fixes the size of a micro-batch, and `batches` their number."""
    doubled = {size for power in range(9) for size in (1 << power, 3 << power)}
    for count in (
        [batches]
        if batches
        else sorted(size for size in doubled if size <= min(_MOST_MICRO_BATCHES, workload.sequences))
    ):
        # Blocks of one size, so that the last is not nearly empty.
        each = math.ceil(workload.sequences / count)
        sizes = {math.ceil(each / math.ceil(each / size)) for size in doubled if size <= _MOST_ROWS}
        for size, chunk in itertools.product([rows] if rows else sorted(sizes), _CHUNKS):
            if size <= chunk or chunk == _CHUNKS[-1]:
                yield BlockShape(size, count, max(chunk, size))


def best_placement(programs: list[Program], speeds: Speeds, limits: dict[MemoryTier, int]) -> Placement:
    """Return the fastest placement. Each program must have some placement that fits."""

    def bound(program: Program) -> float:
        """Return a lower bound on a program's seconds: its compute time with everything in the fastest tier."""
        return sum(
            steps
            * (
                terms[0][9]
                + sum(
                    total * costs[most > 0].min()
                    for total, costs, most in zip(
                        program.totals, terms[0][:9].reshape(3, 3), program.most.reshape(3, 3), strict=True
                    )
                )
            )
            for steps, terms in program.phases(speeds)
        )

    best = programs[0].placement(programs[0].furthest(), speeds)
    for least, program in sorted(((bound(candidate), candidate) for candidate in programs), key=lambda pair: pair[0]):
        if least >= best.seconds:
            break
        if (counts := program.solve(speeds, limits)) is not None and program.seconds(counts, speeds) < best.seconds:
            best = program.placement(counts, speeds)
    return best
