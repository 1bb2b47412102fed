"""Simulated replicas behind the real router."""

import heapq
import math
import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from kvfold.engine.policies.settings import PolicyConfig
from kvfold.server.router import Objectives, Router, Ticket, Traits
from kvfold.tools.simulation.memory import SimulatedRequest, SimulatedStore
from kvfold.tools.simulation.results import mean_of, percentile_of
from kvfold.tools.simulation.simulator import Server, Simulation, requests_of
from kvfold.tools.simulation.workload import BLOCK_TOKENS, Workload
from kvfold.utils.errors import QueueFullError


@dataclass(frozen=True)
class Cluster:
    replicas: int
    store_tokens: int
    """Each replica's store, in 16-bit tokens. With global routing, the stores form one shared tier."""
    bandwidth: int
    """The bytes a second that a replica fetches from a store."""
    objectives: Objectives


@dataclass(frozen=True)
class ClusterResult:
    """Counts, rates and times are as in a single server's `Result`."""

    routing: str
    policy: str
    requests: int
    completed: int
    rejected: int
    refused: int
    prefix_hit_share: float
    fetched_share: float
    throughput_requests_s: float
    mean_ttft_s: float | None
    p50_ttft_s: float | None
    p99_ttft_s: float | None
    mean_between_tokens_s: float | None
    mean_latency_s: float | None
    decision_ms: float
    p99_decision_ms: float


class _Run:
    def __init__(
        self, workload: Workload, server: Server, settings: PolicyConfig, cluster: Cluster, routing: str
    ) -> None:
        self.requests = requests_of(workload, server)
        token_bytes = server.footprint.token_size
        stored = int(cluster.store_tokens * server.profile.token_bytes / token_bytes)
        is_shared, fetch_s = routing == "global", token_bytes / cluster.bandwidth
        shared = SimulatedStore(OrderedDict(), stored * cluster.replicas // BLOCK_TOKENS, fetch_s)
        each = workload if workload.rate is None else workload.faster(1 / cluster.replicas)
        self.replicas = [Simulation(each, server, settings, self.requests) for _ in range(cluster.replicas)]
        self._router = Router(
            cluster.replicas, BLOCK_TOKENS, routing=routing, objectives=cluster.objectives, seed=server.seed
        )
        self._router.set_shared(stored * cluster.replicas)
        costs, chunk = server.profile.timing(server.recipe).costs, self.replicas[0].policy.chunk_tokens
        traits = Traits(costs, fetch_s, int(server.capacity / token_bytes), stored * (not is_shared), chunk)
        for number, replica in enumerate(self.replicas):
            replica.memory.store = (
                shared if is_shared else SimulatedStore(OrderedDict(), stored // BLOCK_TOKENS, fetch_s)
            )
            self._router.update(number, traits)
        self._tickets: dict[SimulatedRequest, Ticket] = {}
        self._due: list[tuple[float, int]] = []
        self._next = [math.inf] * cluster.replicas
        self._is_busy = [False] * cluster.replicas
        self.decisions: list[float] = []
        self.refused = 0

    def run(self, flushes: bool) -> None:
        for request in self.requests:
            self._advance(request.arrival)
            self._route(request)
        self._advance(math.inf)
        for number, replica in enumerate(self.replicas):
            replica.policy.is_flushing = flushes
            self._wake(
                number, max(replica.ends[-1] if replica.ends else 0, self.requests[-1].arrival if self.requests else 0)
            )
        self._advance(math.inf)

    def _wake(self, number: int, when: float) -> None:
        if when < self._next[number]:
            self._next[number] = when
            heapq.heappush(self._due, (when, number))

    def _route(self, request: SimulatedRequest) -> None:
        began = time.perf_counter()
        try:
            ticket = self._router.route(request.arrival, request.prompt_len, request.max_output, request.blocks)
        except QueueFullError:
            self.refused += 1
            return
        finally:
            self.decisions.append(time.perf_counter() - began)
        self._tickets[request], request.may_fetch = ticket, ticket.may_fetch
        self.replicas[ticket.prefill_replica].policy.add(request)
        if not self._is_busy[ticket.prefill_replica]:
            self._wake(ticket.prefill_replica, request.arrival)

    def _advance(self, until: float) -> None:
        """Run the replicas' steps that begin before `until`. The router learns of a step only when it has ended."""
        while self._due and self._due[0][0] < until:
            now, number = heapq.heappop(self._due)
            if now != self._next[number]:
                continue
            replica, self._next[number] = self.replicas[number], math.inf
            for job in replica.changed:
                self._router.end_prefill(self._tickets[job], now)
                if job.finished_at is not None:
                    assert replica.memory.store is not None
                    replica.memory.store.put(job.blocks)
                    self._router.finish(self._tickets.pop(job), job.length, job.blocks)
            replica.changed, batch = [], replica.policy.schedule(now)
            self._is_busy[number] = bool(batch)
            self._wake(
                number,
                replica.step(batch, now) if batch else max(replica.policy.deadline, math.nextafter(now, math.inf)),
            )


def simulate_cluster(
    workload: Workload, server: Server, settings: PolicyConfig, cluster: Cluster, routing: str
) -> ClusterResult:
    (run := _Run(workload, server, settings, cluster, routing)).run(server.flushes)
    done = [request for request in run.requests if request.finished_at is not None]
    rows = [(request.arrival, request.first_token_at, request.finished_at, request.length - 1) for request in done]
    arrivals, firsts, ends, gaps = np.array(rows, np.float64).reshape(-1, 4).T
    waits, total, prompts = (
        firsts - arrivals,
        len(workload.prompts) + workload.failed,
        max(sum(request.prompt_len for request in done), 1),
    )
    decisions = 1000 * np.array(run.decisions or [0])
    return ClusterResult(
        routing=routing,
        policy=str(settings),
        requests=total,
        completed=len(done),
        rejected=total - len(run.requests),
        refused=run.refused,
        prefix_hit_share=sum(request.hit or 0 for request in done) / prompts,
        fetched_share=sum(request.fetched for request in done) / prompts,
        throughput_requests_s=len(done) / float(ends.max(initial=1e-9)),
        decision_ms=float(decisions.mean()),
        p99_decision_ms=float(np.percentile(decisions, 99)),
        mean_ttft_s=mean_of(waits),
        p50_ttft_s=percentile_of(waits, 50),
        p99_ttft_s=percentile_of(waits, 99),
        mean_between_tokens_s=float((ends - firsts).sum() / gaps.sum()) if gaps.sum() else None,
        mean_latency_s=mean_of(ends - arrivals),
    )
