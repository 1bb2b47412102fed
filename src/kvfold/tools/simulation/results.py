"""The figures of a simulation."""

from dataclasses import dataclass

import numpy as np

from kvfold.engine.policies.settings import PolicyConfig
from kvfold.tools.simulation.simulator import Server, Simulation
from kvfold.tools.simulation.workload import Workload

_MEMORY_POINTS = 300
_MOST_BACKLOG = 0.03  # seconds more of waiting, for each second that passes


@dataclass(frozen=True)
class Result:
    """docs/simulator.md describes each field. Times are of the completed requests, and None without any."""

    policy: str
    derived: dict[str, object]
    offered_requests_s: float | None
    requests: int
    completed: int
    rejected: int
    unfinished: int
    preemptions: int
    peak_kv_tokens: int
    prefix_hit_share: float
    duration_s: float
    throughput_tokens_s: float
    throughput_requests_s: float
    steady_requests_s: float | None
    keeps_up: bool
    mean_latency_s: float | None
    steady_latency_s: float | None
    p50_latency_s: float | None
    p99_latency_s: float | None
    mean_ttft_s: float | None
    p99_ttft_s: float | None
    p99_between_tokens_s: float | None
    notes: list[str]
    memory: list[tuple[float, float]]
    """Times, and the most tokens in use since the one before."""


def simulate(workload: Workload, server: Server, settings: PolicyConfig) -> Result:
    (simulation := Simulation(workload, server, settings)).run()
    requests, token_bytes = simulation.requests, server.profile.token_bytes
    done = [own for own in requests if own.finished_at is not None]
    times = np.array([(own.arrival, own.first_token_at, own.finished_at) for own in done], np.float64)
    arrivals, firsts, ends = times.reshape(-1, 3).T
    latencies, waits = ends - arrivals, firsts - arrivals
    duration = simulation.ends[-1] if simulation.ends else 0.0
    # The middle half leaves out the filling of an empty server, and its draining.
    middle = slice(len(done) // 4, len(done) - len(done) // 4)
    fluid = server.fluid(workload)
    # A short run can end before an overload shows.
    is_possible = fluid and (any(own.hit for own in done) or fluid.demand.rate <= fluid.highest_rate(server.capacity))
    total, admitted = len(workload.prompts) + workload.failed, [own for own in requests if own.hit is not None]
    return Result(
        policy=str(settings),
        derived={
            name: round(own / token_bytes) if isinstance(own, float) else own
            for name, own in simulation.policy.derived.items()
        },
        offered_requests_s=workload.rate,
        requests=total,
        completed=len(done),
        rejected=total - len(requests),
        unfinished=len(simulation.policy.running) + len(simulation.policy.waiting),
        preemptions=sum(own.preemptions for own in requests),
        peak_kv_tokens=-(-max(simulation.held, default=0) // token_bytes),
        prefix_hit_share=sum(own.hit or 0 for own in admitted) / max(sum(own.prompt for own in admitted), 1),
        duration_s=duration,
        throughput_tokens_s=sum(own.length for own in done) / (duration or 1),
        throughput_requests_s=len(done) / (duration or 1),
        steady_requests_s=_rate(np.sort(ends)[middle]),
        keeps_up=bool(is_possible) and not _queue_grows(arrivals[middle], waits[middle]),
        mean_latency_s=mean_of(latencies),
        steady_latency_s=mean_of(latencies[middle]),
        p50_latency_s=percentile_of(latencies, 50),
        p99_latency_s=percentile_of(latencies, 99),
        mean_ttft_s=mean_of(waits),
        p99_ttft_s=percentile_of(waits, 99),
        p99_between_tokens_s=_slowest_gap(simulation),
        notes=simulation.notes,
        memory=_memory_over_time(simulation),
    )


def _queue_grows(arrivals: np.ndarray, waits: np.ndarray) -> bool:
    if not (half := len(waits) // 2):
        return False
    passed, added = (own[-half:].mean() - own[:half].mean() for own in (arrivals, waits))
    return bool(added > _MOST_BACKLOG * passed)


def _rate(times: np.ndarray) -> float | None:
    return (len(times) - 1) / float(times[-1] - times[0]) if len(times) and times[-1] > times[0] else None


def mean_of(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def percentile_of(values: np.ndarray, percent: int) -> float | None:
    return float(np.percentile(values, percent)) if len(values) else None


def _slowest_gap(simulation: Simulation) -> float | None:
    if not simulation.gaps:
        return None
    order = np.argsort(gaps := np.array(simulation.gaps))
    counted = np.array(simulation.gap_counts)[order].cumsum()
    return float(gaps[order[np.searchsorted(counted, 0.99 * counted[-1])]])


def _memory_over_time(simulation: Simulation) -> list[tuple[float, float]]:
    if not simulation.ends:
        return []
    ends, peaks = np.array(simulation.ends), np.zeros(_MEMORY_POINTS)
    width = ends[-1] / _MEMORY_POINTS
    np.maximum.at(peaks, np.minimum(ends / width, _MEMORY_POINTS - 1).astype(np.int64), simulation.held)
    return [
        (width * (index + 1), peak / simulation.server.profile.token_bytes) for index, peak in enumerate(peaks.tolist())
    ]
