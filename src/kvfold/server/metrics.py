"""Prometheus metrics. docs/reference/http.md lists them."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvfold.server.backend import Backend

_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_LATENCIES = {
    "first_token": ("time_to_first_token", "From a request's arrival to its first token."),
    "between_tokens": ("time_between_tokens", "From each token of an output to the next."),
    "request": ("request_duration", "From a request's arrival to its end."),
}
# By name: the field of `EngineStats`, the label of its keys if it has any, and the meaning.
_GAUGES = {
    "pool_capacity_bytes": ("kv_memory", "", "The size of the KV pool."),
    "pool_used_bytes": ("running_bytes", "", "KV bytes of the running requests."),
    "pool_cached_bytes": ("cached_bytes", "", "KV bytes of cached prefixes, which can be evicted."),
    "compression_ratio": ("ratio", "", "The running requests' size in 16 bits over their KV bytes."),
    "draft_acceptance": ("acceptance", "", "The share of the drafted tokens that were accepted."),
    "tokens_per_step": ("tokens_per_step", "", "The mean tokens that a decode step has given a request."),
    "requests_running": ("running", "", "Requests that hold memory."),
    "requests_running_peak": ("peak_running", "", "The most requests that have run at once."),
    "requests_waiting": ("waiting", "", "Requests in the queue."),
    "recipe": ("recipe", "recipe", "How requests are stored now."),
}
_COUNTERS = {
    "steps": ("steps", "", "Forward passes."),
    "read_tokens": ("read_tokens", "", "Prompt tokens that were not cached."),
    "generated_tokens": ("generated_tokens", "", "Output tokens."),
    "decode_steps": ("decode_steps", "", "Decode steps, counted once for each request in them."),
    "drafted_tokens": ("drafted_tokens", "", "Drafted tokens that were verified."),
    "accepted_tokens": ("accepted_tokens", "", "Drafted tokens that were accepted."),
    "recomputed_tokens": ("recomputed_tokens", "", "Tokens that were recomputed after a preemption."),
    "swapped_bytes": ("swapped_bytes", "", "Bytes that preemption moved to the next tier."),
    "prefix_hits": ("hits", "tier", "Requests that found a prefix."),
    "prefix_hit_tokens": ("hit_tokens", "tier", "Prompt tokens that were cached."),
    "blended_tokens": ("blended_tokens", "", "Prompt tokens that blend saved computing."),
    "preemptions": ("preemptions", "mode", "Requests that were preempted."),
    "requests_finished": ("finished", "reason", "Requests that have ended."),
}


class Metrics(Collector):
    def __init__(self, backend: Callable[[], Backend | None]) -> None:
        self._backend, self.registry = backend, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._latencies = {
            key: Histogram(f"kvfold_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
            for key, (name, meaning) in _LATENCIES.items()
        }
        self.responses = Counter("kvfold_http_responses", "Under /v1, by status.", ["status"], registry=self.registry)

    def observe(self, name: str, seconds: float) -> None:
        self._latencies[name].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if (backend := self._backend()) is None:
            return
        stats_by_replica = backend.stats()
        for name, (field, label, meaning) in (_GAUGES | _COUNTERS).items():
            labels = [label] * bool(label) + ["replica"] * ("" not in stats_by_replica)
            family = (GaugeMetricFamily if name in _GAUGES else CounterMetricFamily)(
                f"kvfold_{name}", meaning, labels=labels
            )
            for replica, stats in stats_by_replica.items():
                value = getattr(stats, field)
                values = {value: 1} if isinstance(value, str) else value if label else {"": value}
                for key, number in values.items():
                    family.add_metric([key] * bool(label) + [replica] * bool(replica), number)
            yield family
        yield from backend.extra_metrics()
