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
    """What a simulation gave. Times are of the completed requests, and None without any."""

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
    """Pairs of a time and the most tokens in use since the previous time."""


def simulate(workload: Workload, server: Server, settings: PolicyConfig) -> Result:
    (simulation := Simulation(workload, server, settings)).run()
    requests, token_bytes = simulation.requests, server.profile.token_bytes
    done = [request for request in requests if request.finished_at is not None]
    times = np.array([(request.arrival, request.first_token_at, request.finished_at) for request in done], np.float64)
    arrivals, firsts, ends = times.reshape(-1, 3).T
    latencies, waits = ends - arrivals, firsts - arrivals
    duration = simulation.ends[-1] if simulation.ends else 0.0
    # The middle half leaves out the filling of an empty server, and its draining.
    middle = slice(len(done) // 4, len(done) - len(done) // 4)
    fluid = server.fluid(workload)
    # A short run can end before an overload shows.
    is_possible = fluid and (
        any(request.hit for request in done) or fluid.demand.rate <= fluid.highest_rate(server.capacity)
    )
    total, admitted = (
        len(workload.prompts) + workload.failed,
        [request for request in requests if request.hit is not None],
    )
    return Result(
        policy=str(settings),
        derived={
            name: round(value / token_bytes) if isinstance(value, float) else value
            for name, value in simulation.policy.derived.items()
        },
        offered_requests_s=workload.rate,
        requests=total,
        completed=len(done),
        rejected=total - len(requests),
        unfinished=len(simulation.policy.running) + len(simulation.policy.waiting),
        preemptions=sum(request.preemptions for request in requests),
        peak_kv_tokens=-(-max(simulation.held, default=0) // token_bytes),
        prefix_hit_share=sum(request.hit or 0 for request in admitted)
        / max(sum(request.prompt_len for request in admitted), 1),
        duration_s=duration,
        throughput_tokens_s=sum(request.length for request in done) / (duration or 1),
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
    passed, added = (times[-half:].mean() - times[:half].mean() for times in (arrivals, waits))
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
