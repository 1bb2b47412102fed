"""WAIT in its strict form (Ao, Luo, Simchi-Levi and Wang, arXiv 2504.11320). It needs the outputs' lengths."""

import bisect
import itertools
from collections import OrderedDict, defaultdict

import numpy as np

from kvfold.engine.policies.fluid import Demand, Fluid
from kvfold.engine.policies.gathering import Gathering
from kvfold.engine.policies.jobs import J, Memory, SchedulerOutput
from kvfold.engine.policies.lengths import Predictor
from kvfold.engine.policies.policy import SchedulerContext
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.engine.policies.thresholds import Thresholds, boundaries_for, wait_thresholds

_DOUBLING = tuple(2**power - 1 for power in range(4, 16))


class Wait(Gathering[J]):
    """Requests of about one length are a type. A type takes a step only once a threshold of new ones has gathered."""

    def __init__(self, memory: Memory[J], settings: PolicyConfig, context: SchedulerContext) -> None:
        super().__init__(memory, settings, context)
        self._predictor = Predictor() if settings.predictor == "learned" else None
        fluid = None if self._predictor else context.fluid
        # A request keeps its type, so those that cannot be fitted to the load beforehand are fixed.
        doubling = _DOUBLING[: settings.segments]
        self._boundaries = settings.boundaries or (
            boundaries_for(fluid.demand, settings.segments) if fluid else doubling
        )
        given = settings.thresholds or (1,)
        self._counts = list(given * len(self._boundaries) if len(given) == 1 else given)
        self._thresholds: Thresholds | None = None
        self._types: dict[J, int] = {}
        self._queues: defaultdict[int, OrderedDict[J, None]] = defaultdict(OrderedDict)
        self._set_initial_thresholds(fluid)

    def _derive(self, fluid: Fluid) -> None:
        types = np.searchsorted(self._boundaries[:-1], fluid.demand.decodes)
        present = np.unique(types).tolist()
        given = [self._counts[kind] for kind in present] if self.settings.thresholds else None
        parts = [fluid.of(fluid.demand.part(types == kind)) for kind in present]
        self._check(thresholds := wait_thresholds(parts, self.memory.capacity, given), fluid)
        self._thresholds = thresholds
        for kind, count in zip(present, thresholds.counts, strict=True):
            self._counts[kind] = count

    @property
    def derived(self) -> dict[str, object]:
        memory = {"memory": self._thresholds.memory} if self._thresholds else {}
        return {"boundaries": list(self._boundaries), "thresholds": self._counts, **memory}

    def add(self, job: J) -> None:
        job.predicted = self._predictor.predict(job) if self._predictor else job.predicted or job.max_output
        self._types[job] = bisect.bisect_left(self._boundaries, job.predicted - 1, hi=len(self._boundaries) - 1)
        super().add(job)

    def _most_output(self, job: J) -> int:
        return job.predicted

    def _seen_demand(self) -> Demand:
        return self._arrivals.demand()

    def remove(self, job: J) -> None:
        super().remove(job)
        del self._types[job]
        if self._predictor:
            self._predictor.add(job)

    def _enqueue(self, job: J, *, in_front: bool = False) -> None:
        super()._enqueue(job, in_front=in_front)
        queue = self._queues[self._types[job]]
        queue[job] = None
        queue.move_to_end(job, last=not in_front)

    def _dequeue(self, job: J) -> None:
        super()._dequeue(job)
        del self._queues[self._types[job]][job]

    def _select(self) -> SchedulerOutput[J]:
        batch: SchedulerOutput[J] = SchedulerOutput()
        entering: list[J] = []
        running = defaultdict(list)
        for job in self.running:
            running[self._types[job]].append(job)
        for kind, queue in self._queues.items():
            members, threshold = running[kind], self._counts[kind]
            queued, begun = (
                list(itertools.islice(queue, threshold)),
                sum(not job.output_len or job.prefill_left > 0 for job in members),
            )
            if len(queued) == threshold or begun or self._is_overdue(members + queued):
                self._add_stages(members, threshold, batch)
                entering += queued[: max(threshold - begun, 0)]
            else:
                self._paused += members + queued
        self._admit_in_order(sorted(entering, key=lambda job: job.arrival), batch)
        return batch
