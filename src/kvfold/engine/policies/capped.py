"""Nested WAIT in the capped form behind the paper's figures (arXiv 2504.11320)."""

import bisect

from kvfold.engine.policies.chunked import Chunked
from kvfold.engine.policies.fluid import Fluid
from kvfold.engine.policies.gathering import Gathering
from kvfold.engine.policies.jobs import J, Memory, SchedulerOutput
from kvfold.engine.policies.policy import MAX_RUNNING, SchedulerContext
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.engine.policies.thresholds import Segments, boundaries_for

_FILL = 0.95


class NestedWaitCapped(Gathering[J], Chunked[J]):
    """One cap on the running requests is divided among the segments, and evenly among each segment's stages.

    So a segment admits requests at a steady rate, which may be far below one a step.
    """

    spare_share = Chunked.spare_share

    def __init__(self, memory: Memory[J], settings: PolicyConfig, context: SchedulerContext) -> None:
        super().__init__(memory, settings, context)
        self.max_running = settings.max_running or max(settings.cap or 0, MAX_RUNNING)
        # Until the load is known, this is chunked prefill.
        self._total = settings.cap or self.max_running
        self._boundaries: tuple[int, ...] = (0,)
        self._caps: tuple[int, ...] = (self._total,)
        self._widths = [1]
        self._entered: dict[J, int] = {}
        self._turn = self._openings = 0
        self._set_initial_thresholds(context.fluid)

    def _derive(self, fluid: Fluid) -> None:
        settings = self.settings
        boundaries = settings.boundaries or boundaries_for(fluid.demand, settings.segments)
        segments = Segments(fluid, boundaries)
        sustained = segments.total_for(_FILL * self.memory.capacity / fluid.work, settings.margin)
        self._total = settings.cap or min(sustained, self.max_running)
        self._caps, self._widths = segments.caps(self._total, settings.margin), [max(n, 1) for n in segments.widths]
        self._boundaries = boundaries[: len(self._caps)]
        self._entered = {job: self._segment(job) for job in self.running}

    @property
    def derived(self) -> dict[str, object]:
        return {"boundaries": list(self._boundaries), "cap": self._total, "segment_caps": list(self._caps)}

    def _segment(self, job: J) -> int:
        return bisect.bisect_left(self._boundaries, job.output_len, hi=len(self._boundaries) - 1)

    def remove(self, job: J) -> None:
        super().remove(job)
        self._entered.pop(job, None)

    def _select(self) -> SchedulerOutput[J]:
        self._turn += 1
        batch = self._select_with(0)
        # If nothing runs, no step passes to bring the next opening nearer.
        return batch if batch or self._lacks_memory else self._select_with(1)

    def _select_with(self, least_openings: int) -> SchedulerOutput[J]:
        last, ends, entered = len(self._caps) - 1, self._boundaries, self._entered
        inside: list[list[J]] = [[] for _ in ends]
        queues: list[list[J]] = [[] for _ in ends]
        for job in self.running:
            if (index := entered[job]) < last and job.output_len > ends[index]:
                queues[index + 1].append(job)
            else:
                inside[index].append(job)
        self._paused, jobs = [], []
        for index, (cap, width, members, queue) in enumerate(
            zip(self._caps, self._widths, inside, queues, strict=True)
        ):
            due = self._turn * cap // width - (self._turn - 1) * cap // width
            openings = max(min(max(due, least_openings), cap - len(members)), 0)
            if not index:
                self._openings = openings
            is_short = len(queue if index else self.waiting) < due and len(members) < cap
            if self.settings.waits and is_short and not self._is_overdue(members + queue):
                self._paused += [job for job in members + queue if not job.prefill_left]
                jobs += [job for job in members if job.prefill_left]
                continue
            entered.update(dict.fromkeys(queue[:openings], index))
            jobs += members + queue[:openings]
        return self._share_out(jobs)

    def _admit(self, job: J, batch: SchedulerOutput[J]) -> bool:
        if self._openings <= 0:
            return False
        if len(self.running) >= self._total or not super()._admit(job, batch):
            self._lacks_memory = True
            return False
        self._openings -= 1
        self._entered[job] = self._segment(job)
        return True
