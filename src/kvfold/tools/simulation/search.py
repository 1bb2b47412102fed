"""Searches over simulations: the highest rate within an objective, and a policy's best options."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvfold.engine.policies.gathering import InfeasibleError
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.tools.simulation.results import Result, simulate
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.workload import Workload

TUNING_REQUESTS = 2000

_LOADS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 1.0, 1.1)  # of the fluid limit
_MOST_EXTENSIONS = 8
_BISECTIONS = 4
_CHUNKS = (128, 256, 512, 1024, 2048)
_RUNNING = (16, 24, 32, 48, 64, 96, 112, 128, 192, 256, 512)
_GRIDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "prefill-first": {"max_running": _RUNNING, "batch_tokens": (512, 1024, 2048, 4096, 8192)},
    "chunked": {"max_running": _RUNNING, "chunk_tokens": _CHUNKS},
    "paced": {"max_running": _RUNNING, "chunk_tokens": _CHUNKS},
    "nested-wait-capped": {
        "cap": (*range(20, 201, 10), 256, 512),
        "segments": (1, 2, 3, 4, 5, 10, 20),
        "chunk_tokens": _CHUNKS,
        "waits": (False, True),
    },
    "nested-wait": {"segments": (1, 2, 3, 4, 5, 10, 20)},
    "wait": {},
}


@dataclass(frozen=True)
class Objective:
    mean_latency_s: float | None = None
    p99_ttft_s: float | None = None

    def is_met(self, result: Result | None) -> bool:
        if result is None or not result.keeps_up:
            return False
        pairs = (result.mean_latency_s, self.mean_latency_s), (result.p99_ttft_s, self.p99_ttft_s)
        return all(most is None or (value is not None and value <= most) for value, most in pairs)

    def __str__(self) -> str:
        limits = ("mean latency", self.mean_latency_s), ("p99 time to first token", self.p99_ttft_s)
        return " and ".join(f"{name} within {most:.3g} s" for name, most in limits if most is not None)


@dataclass(frozen=True)
class Sweep:
    highest: Result | None
    """The result at the highest rate that meets the objective."""
    results: list[Result]
    """The results in order of rate, without the rates at which the policy is infeasible."""


def _attempt(workload: Workload, server: Server, settings: PolicyConfig) -> Result | None:
    try:
        return simulate(workload, server, settings)
    except InfeasibleError:
        return None


def sweep(
    workload: Workload, server: Server, settings: PolicyConfig, objective: Objective, on_run: Callable[[], None]
) -> Sweep:
    """Find the highest rate that meets the objective. A grid comes first, as strict policies are slow at low rates."""
    tried: dict[float, Result | None] = {}

    def passes(rate: float) -> bool:
        tried[rate] = _attempt(workload.at(rate, server.seed), server, settings)
        on_run()
        return objective.is_met(tried[rate])

    if not (fluid := server.fluid(workload)):
        return Sweep(None, [])
    limit = fluid.highest_rate(server.capacity) / float(server.can_fit(workload).mean())
    good = [load * limit for load in _LOADS if passes(load * limit)]
    for _ in range(_MOST_EXTENSIONS):
        if good and good[-1] < max(tried):
            break
        # Prefix hits can take a server past the limit, and bursts can keep it far below.
        if passes(rate := 1.3 * max(tried) if good else min(tried) / 2):
            good.append(rate)
    best = max(good, default=None)
    for _ in range(_BISECTIONS):
        if best and (above := [rate for rate in tried if rate > best]) and passes(rate := (best + min(above)) / 2):
            best = rate
    return Sweep(tried[best] if best else None, [result for rate in sorted(tried) if (result := tried[rate])])


def tune(workload: Workload, server: Server, settings: PolicyConfig, on_run: Callable[[], None]) -> PolicyConfig:
    """Minimise the mean latency by coordinate descent over the options that `settings` leaves at their defaults."""
    sample, plain = workload.first(TUNING_REQUESTS), PolicyConfig(settings.name)
    grid = {
        key: values for key, values in _GRIDS[settings.name].items() if getattr(settings, key) == getattr(plain, key)
    }
    if settings.boundaries or len(np.unique(sample.outputs)) == 1:
        grid.pop("segments", None)
    latencies: dict[PolicyConfig, float] = {}

    def latency(candidate: PolicyConfig) -> float:
        if candidate not in latencies:
            result = _attempt(sample, server, candidate)
            latencies[candidate] = (result.mean_latency_s if result else None) or math.inf
            on_run()
        return latencies[candidate]

    def neighbours(key: str) -> Iterator[PolicyConfig]:
        return (dataclasses.replace(best, **{key: value}) for value in grid[key])

    best, unchanged = settings, 0
    for key in itertools.cycle(grid):
        candidate = min(neighbours(key), key=latency)
        # A gain of under a thousandth is noise, and would only lengthen the result.
        best, unchanged = (candidate, 1) if latency(candidate) < 0.999 * latency(best) else (best, unchanged + 1)
        if unchanged >= len(grid):
            break
    return best
