"""What the WAIT policies share: holding requests back until enough have gathered, but never for too long."""

import math
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from kvfold.engine.policies.costs import Costs
from kvfold.engine.policies.fluid import Demand, Fluid
from kvfold.engine.policies.jobs import J, Memory, SchedulerOutput
from kvfold.engine.policies.lengths import Arrivals, Lengths
from kvfold.engine.policies.policy import Policy, SchedulerContext
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.engine.policies.thresholds import Thresholds
from kvfold.utils.errors import InputError

_REPLAN_ARRIVALS = 32
_STEP_MEMORY = 0.98
_ROUNDING_S = 1e-6


class InfeasibleError(InputError):
    """No thresholds meet the theorems' conditions."""


class Gathering(Policy[J]):
    allows_drafts = False
    spare_share = 0.0  # the thresholds are what bounds the memory

    def __init__(self, memory: Memory[J], settings: PolicyConfig, context: SchedulerContext) -> None:
        super().__init__(memory, settings, context)
        self._max_wait = math.inf if settings.max_wait is None else settings.max_wait
        self._lengths, self._arrivals = Lengths(), Arrivals()
        self._is_learning, self._has_warned = True, False
        self._paused: list[J] = []
        self._refused: J | None = None
        self._lacks_memory = self._was_busy = False
        self._now = self._step_s = 0.0

    @abstractmethod
    def _select(self) -> SchedulerOutput[J]:
        """Return the step that the thresholds allow, and add the jobs that they hold back to `_paused`."""

    @abstractmethod
    def _derive(self, fluid: Fluid) -> None:
        """Set the thresholds for this load, or raise `InfeasibleError` and leave them as they were."""

    def _set_initial_thresholds(self, fluid: Fluid | None) -> None:
        if fluid:
            self._derive(fluid)
            self._is_learning = False
        elif self.settings.thresholds or (self.settings.boundaries and self.settings.name == "nested-wait"):
            boundaries = self.settings.boundaries or (0,)
            # What is infeasible with the shortest prompts, and next to no load, is so with any.
            least = Demand(1e-9, np.ones(len(boundaries), np.int64), np.array(boundaries))
            self._has_warned = True
            self._derive(Fluid(least, Costs(((1, 1),)), self.context.footprint))
            self._has_warned = False

    def add(self, job: J) -> None:
        super().add(job)
        if self._is_learning:
            self._arrivals.add(job, self._most_output(job))
            # Often at first, while there is little to go by.
            if self._step_s and (self._arrivals.count % _REPLAN_ARRIVALS == 0 or self._arrivals.count in (4, 8, 16)):
                self._replan()

    def _most_output(self, job: J) -> int:
        return job.max_output

    def _seen_demand(self) -> Demand:
        return self._arrivals.demand(self._lengths.typical(self.running, len(self._arrivals)))

    def _replan(self) -> None:
        try:
            self._derive(Fluid(self._seen_demand(), Costs(((1, self._step_s),)), self.context.footprint))
        except InfeasibleError as error:
            self._warn_once(f"{error} It goes on with the thresholds that it has, and may preempt.")

    def remove(self, job: J) -> None:
        super().remove(job)
        self._lengths.add(job)

    def _dequeue(self, job: J) -> None:
        super()._dequeue(job)
        if job is self._refused:
            self._refused = None

    def schedule(self, now: float) -> SchedulerOutput[J]:
        passed, self._now = now - self._now, now
        if self._was_busy:
            self._step_s = _STEP_MEMORY * self._step_s + (1 - _STEP_MEMORY) * passed if self._step_s else passed
        if self._max_wait < math.inf:
            for job in self._paused:
                job.paused_s += passed
        self._paused, self._lacks_memory = [], False
        batch = self._select()
        if not batch and self._lacks_memory:
            # The jobs that wait for a threshold hold the very memory that admission needs.
            self._paused = []
            self._add_whole(self.running, batch)
            self._make_fit(batch)
        self._was_busy = bool(batch) and bool(self.running)
        return batch

    @property
    def deadline(self) -> float:
        return self._now + self._max_wait - max((job.paused_s for job in self._paused), default=-math.inf) + _ROUNDING_S

    def _is_overdue(self, jobs: Iterable[J]) -> bool:
        """Whether these jobs have waited so long that their threshold counts as met."""
        return self.is_flushing or (self._max_wait < math.inf and any(job.paused_s >= self._max_wait for job in jobs))

    def _make_fit(self, batch: SchedulerOutput[J]) -> bool:
        fitted = super()._make_fit(batch)
        self._lacks_memory |= not fitted
        return fitted

    def _add_stages(self, jobs: list[J], threshold: int, batch: SchedulerOutput[J]) -> None:
        """Add up to `threshold` decodes from each stage, oldest first. A prefill that has begun always continues."""
        taken: dict[int, int] = {}
        for job in jobs:
            if job.prefill_left:
                self._add_whole([job], batch)
            elif (count := taken.get(job.output_len, 0)) < threshold:
                taken[job.output_len] = count + 1
                batch.decodes.append(job)

    def _admit_in_order(self, jobs: list[J], batch: SchedulerOutput[J]) -> None:
        """Admit jobs into the batch. None overtakes a refused job, or a large one might never get its room."""
        if not self._make_fit(batch):
            return
        if self._refused:
            jobs = [self._refused, *(job for job in jobs if job is not self._refused)]
        for job in jobs:
            job.is_fetching = False
            if self._admit(job, batch):
                self._add_whole([job], batch)
                continue
            self._lacks_memory = True
            if not job.is_fetching:
                self._refused = job
                break
        if jobs:
            self._make_fit(batch)

    def _check(self, thresholds: Thresholds, fluid: Fluid) -> None:
        name, capacity, describe = self.settings.name, self.memory.capacity, self.context.describe
        counts, rate = "/".join(map(str, thresholds.counts)), f"{fluid.demand.rate:.3g} requests a second"
        remedy = "nested-wait-capped and paced have no such limit."
        if not self.settings.thresholds and not thresholds.keeps_up and max(thresholds.counts) > 1:
            raise InfeasibleError(
                f"{name} is infeasible: no thresholds keep up with {rate} within {describe(capacity)}. With {counts}, "
                f"a step takes {thresholds.step_s:.3g} s and the stages hold {describe(thresholds.memory)}. "
                f"Lower the rate; {remedy}"
            )
        if (needed := thresholds.memory + thresholds.buffer) > capacity:
            buffer = f", of which {describe(thresholds.buffer)} are the safety buffer" if thresholds.buffer else ""
            raise InfeasibleError(
                f"{name} is infeasible: it keeps requests at every stage of an output, and with thresholds of {counts} "
                f"that takes {describe(needed)}{buffer}, {needed / capacity:.3g} times the memory of "
                f"{describe(capacity)}. Give it more memory or a smaller recipe; {remedy}"
            )
        if not thresholds.keeps_up:
            self._warn_once(f"{name}: thresholds of {counts} do not keep up with {rate}, so a queue will grow.")
        if thresholds.running > self.max_running:
            self._warn_once(
                f"{name} is not strict here: its stages hold {thresholds.running:,.0f} requests. Raise max_running."
            )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self.context.warn(message)
