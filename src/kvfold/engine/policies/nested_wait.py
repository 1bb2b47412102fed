"""Nested WAIT in its strict form (arXiv 2504.11320). A request shows that it is long by not finishing."""

import bisect
import itertools

from kvfold.engine.policies.fluid import Fluid
from kvfold.engine.policies.gathering import Gathering
from kvfold.engine.policies.jobs import J, Memory, SchedulerOutput
from kvfold.engine.policies.policy import SchedulerContext
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.engine.policies.thresholds import Segments, Thresholds, boundaries_for

_LEARNED_HORIZON_S = 3600.0


class NestedWait(Gathering[J]):
    """The stages are cut into segments. A segment steps once enough jobs wait at its entry and at all earlier ones."""

    def __init__(self, memory: Memory[J], settings: PolicyConfig, context: SchedulerContext) -> None:
        super().__init__(memory, settings, context)
        self._boundaries = settings.boundaries or (0,)
        self._counts = self._given(len(self._boundaries)) or (1,) * len(self._boundaries)
        self._thresholds: Thresholds | None = None
        self._set_initial_thresholds(context.fluid)

    def _given(self, segments: int) -> tuple[int, ...] | None:
        given = self.settings.thresholds
        return given * segments if given and len(given) == 1 else given

    def _derive(self, fluid: Fluid) -> None:
        demand, settings = fluid.demand, self.settings
        boundaries = settings.boundaries or boundaries_for(demand, settings.segments)
        horizon = len(demand.prompts) / demand.rate if self.context.fluid else _LEARNED_HORIZON_S
        given = self._given(len(boundaries))
        thresholds = Segments(fluid, boundaries).thresholds(self.memory.capacity, horizon, settings.risk, given)
        self._check(thresholds, fluid)
        self._thresholds, self._counts, self._boundaries = (
            thresholds,
            thresholds.counts,
            boundaries[: len(thresholds.counts)],
        )

    @property
    def derived(self) -> dict[str, object]:
        memory = {"memory": self._thresholds.memory, "buffer": self._thresholds.buffer} if self._thresholds else {}
        return {"boundaries": list(self._boundaries), "thresholds": list(self._counts), **memory}

    def _is_at_entry(self, job: J) -> bool:
        return not job.prefill_left and job.output_len - 1 in self._boundaries[:-1]

    def _select(self) -> SchedulerOutput[J]:
        boundaries, last = self._boundaries, len(self._boundaries) - 1
        segments: list[list[J]] = [[] for _ in boundaries]
        for job in self.running:
            segments[0 if job.prefill_left else bisect.bisect_left(boundaries, job.output_len, hi=last)].append(job)
        queued = list(itertools.islice(self.waiting, self._counts[0]))
        begun = sum(not job.output_len or job.prefill_left > 0 for job in segments[0])
        gathered = [self._counts[0] if begun else len(queued)]
        for members, before in zip(segments[1:], boundaries, strict=False):
            gathered.append(sum(job.output_len == before + 1 for job in members))
        overdue = [self._is_overdue(members) for members in (segments[0] + queued, *segments[1:])]
        batch: SchedulerOutput[J] = SchedulerOutput()
        for index, (members, count) in enumerate(zip(segments, self._counts, strict=True)):
            if gathered[index] < count and not any(overdue[index:]):
                self._paused += itertools.chain(*segments[index:], () if index else queued)
                queued = queued if index else []
                break
            self._add_stages(members, count, batch)
        self._admit_in_order(queued[: max(self._counts[0] - begun, 0)], batch)
        return batch

    def _victim(self, batch: SchedulerOutput[J]) -> J:
        selected = set(batch.decodes)
        idle = (job for job in reversed(self.running[1:]) if self._is_at_entry(job) and job not in selected)
        return next(idle, self.running[-1])
