"""Everything that `kvfold simulate` finds out about one workload."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvfold.engine.policies.gathering import InfeasibleError
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.tools.simulation.results import Result, simulate
from kvfold.tools.simulation.search import Objective, Sweep, sweep, tune
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.workload import Workload

_SLOWDOWN = 5  # the default objective, as a multiple of an idle server's latency
_LEAST_LATENCIES = 10
_UNTIMED = 2  # prompts this many times longer than the timed ones get a note


@dataclass(frozen=True)
class Finding:
    policy: str
    result: Result | None
    infeasible: str | None = None
    sweep: Sweep | None = None

    @property
    def highest_rate(self) -> float | None:
        return self.sweep.highest.offered_requests_s if self.sweep and self.sweep.highest else None


@dataclass(frozen=True)
class Study:
    workload: Workload
    server: Server
    objective: Objective | None
    findings: list[Finding]

    @property
    def fluid(self) -> dict[str, float | None] | None:
        """The fluid model's figures, which ignore prefix hits and a policy's limits."""
        if not (fluid := self.server.fluid(self.workload)):
            return None
        balance, token_bytes = fluid.equilibrium() if self.workload.rate else None, self.server.profile.token_bytes
        unbounded = fluid.highest_rate()
        return {
            "highest_rate": fluid.highest_rate(self.server.capacity),
            "unbounded_rate": unbounded if unbounded < float("inf") else None,
            "step_s": balance.step_s if balance else None,
            "running": balance.running if balance else None,
            "kv_tokens": balance.memory / token_bytes if balance else None,
        }

    def notes(self) -> Iterator[str]:
        workload, server, profile = self.workload, self.server, self.server.profile
        if not profile.has_timed(server.recipe):
            yield (
                f"{server.recipe} was not timed for this profile. Reading its cache is taken to cost what its bytes "
                "would, and packing, scoring and fetching nothing."
            )
        if len(workload.prompts) and workload.prompts.mean() > _UNTIMED * profile.timed_tokens:
            yield f"The profile was timed on prompts of up to {profile.timed_tokens:,} tokens, and these are longer."
        if workload.blocks and not server.shares_prefixes:
            yield "Prefix hits are not simulated for caches that evict, offload or slide."
        highest = [finding.sweep.highest for finding in self.findings if finding.sweep and finding.sweep.highest]
        if any(result.duration_s < _LEAST_LATENCIES * (result.mean_latency_s or 0) for result in highest):
            yield f"The run lasts under {_LEAST_LATENCIES} mean latencies, so the rate is rough. Use more requests."
        if workload.failed:
            yield f"Rejected as failed in the trace itself: {workload.failed:,}."
        if too_large := int((~server.can_fit(workload)).sum()):
            yield f"Rejected as they can never fit in the memory of {server.kv_tokens:,}: {too_large:,}."

    def document(self) -> dict[str, Any]:
        server = self.server
        common = {
            "simulated": True,
            "trace": self.workload.name,
            "layout": self.workload.layout,
            "model": server.profile.model,
            "machine": server.profile.machine,
            "recipe": str(server.recipe),
            "kv_tokens": server.kv_tokens,
            "fluid": self.fluid,
            "notes": list(self.notes()),
        }
        results = [self._described(finding) for finding in self.findings]
        if len(results) > 1:
            return {**common, "results": results}
        return {**common, **results[0], "notes": [*self.notes(), *results[0].get("notes", ())]}

    def _described(self, finding: Finding) -> dict[str, Any]:
        described: dict[str, Any] = _fields(finding.result) if finding.result else {"policy": finding.policy}
        described |= {"infeasible": finding.infeasible} if finding.infeasible else {}
        if finding.sweep and self.objective:
            described["sweep"] = {
                "objective": dataclasses.asdict(self.objective),
                "highest_rate": finding.highest_rate,
                "results": [_fields(result) for result in finding.sweep.results],
            }
        return described


def _fields(result: Result) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "memory"}


def default_objective(workload: Workload, server: Server) -> Objective:
    if not (fluid := server.fluid(workload)):
        return Objective(1)
    load, costs = fluid.load, fluid.costs
    return Objective(_SLOWDOWN * (costs.layers(load.prefill) + load.decodes * costs.layers(1) + costs.linear(load)))


def study(
    workload: Workload,
    server: Server,
    policies: list[PolicyConfig],
    *,
    objective: Objective | None,
    tunes: bool,
    on_run: Callable[[], None],
) -> Study:
    """Simulate each policy, and with an `objective` sweep its rate.

    A workload without arrival times is reported at the highest rate that the sweep finds.
    """
    findings = []
    for given in policies:
        settings = tune(workload, server, given, on_run) if tunes else given
        result = infeasible = None
        swept = sweep(workload, server, settings, objective, on_run) if objective else None
        if workload.arrivals is None and swept and swept.results:
            result = swept.highest or swept.results[0]
        else:
            try:
                result = simulate(workload.at(1e-3, 0) if workload.arrivals is None else workload, server, settings)
            except InfeasibleError as error:
                if len(policies) == 1 and not (swept and swept.results):
                    raise
                infeasible = str(error)
        findings.append(Finding(str(settings), result, infeasible, swept))
    return Study(workload, server, objective, findings)
