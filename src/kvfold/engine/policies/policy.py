"""What all policies share: the queue, admission, chunks, and preempting the newest."""

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic

from kvfold.cache.sizing import Footprint
from kvfold.engine.policies.fluid import Fluid
from kvfold.engine.policies.jobs import J, Memory, SchedulerOutput
from kvfold.engine.policies.settings import PolicyConfig

MAX_RUNNING = 128
CHUNK_TOKENS = 512

_MOST_PASSED = 64  # bounds a step's work while a store is slow


@dataclass(frozen=True)
class SchedulerContext:
    """What a policy is told of where it runs."""

    footprint: Footprint = field(default_factory=Footprint)
    describe: Callable[[float], str] = "{:,.0f} tokens".format
    """Puts an amount of memory into words."""
    warn: Callable[[str], None] = lambda message: None
    fluid: Fluid | None = None
    """The load, where it is known beforehand. Otherwise a policy learns it as it goes."""
    longest_chunk: int = sys.maxsize
    """Of a prompt that a policy would read whole."""


class Policy(ABC, Generic[J]):
    spare_share = 0.01
    """Admission leaves this much of the memory for the others to grow."""

    def __init__(self, memory: Memory[J], settings: PolicyConfig, context: SchedulerContext) -> None:
        self.memory, self.settings, self.context = memory, settings, context
        self.max_running = settings.max_running or MAX_RUNNING
        self.chunk_tokens = settings.chunk_tokens or CHUNK_TOKENS
        self.waiting: OrderedDict[J, None] = OrderedDict()
        self.running: list[J] = []
        """Those that hold memory, oldest first."""
        self.is_flushing = False
        """Set once no more jobs will come, so that none waits for others."""

    def add(self, job: J) -> None:
        self._enqueue(job)

    def remove(self, job: J) -> None:
        """For a job that has ended, in whatever way."""
        if job in self.waiting:
            self._dequeue(job)
        else:
            self.running.remove(job)

    def requeue(self, job: J) -> None:
        """For a running job that has lost its memory."""
        self.running.remove(job)
        self._enqueue(job, in_front=True)

    def _enqueue(self, job: J, *, in_front: bool = False) -> None:
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=not in_front)

    def _dequeue(self, job: J) -> None:
        del self.waiting[job]

    @abstractmethod
    def plan(self, now: float) -> SchedulerOutput[J]:
        """The next step, which fits in memory. It may be empty."""

    @property
    def deadline(self) -> float:
        """When the last plan, if it was empty, would be another though no job arrived."""
        return math.inf

    @property
    def derived(self) -> dict[str, object]:
        """What it has worked out for itself."""
        return {}

    def _queue_heads(self) -> Iterator[J]:
        """The next job to admit, again and again. It passes those that are fetching, and ends at any other refusal."""
        passed = 0
        while passed < min(len(self.waiting), _MOST_PASSED):
            job = next(itertools.islice(self.waiting, passed, None))
            job.is_fetching = False
            yield job
            if job in self.waiting:
                if not job.is_fetching:
                    return
                passed += 1

    def _admit(self, job: J, batch: SchedulerOutput[J]) -> bool:
        """If there is room for it. It is not yet in the batch."""
        spare = int(self.memory.capacity * self.spare_share) if self.running else 0
        if len(self.running) >= self.max_running or not self.memory.admit(job, batch, spare):
            return False
        self._dequeue(job)
        self.running.append(job)
        return True

    def _add_whole(self, jobs: Iterable[J], batch: SchedulerOutput[J]) -> None:
        for job in jobs:
            if job.unread:
                batch.chunks[job] = job.chunk(self.context.longest_chunk)
            else:
                batch.decodes.append(job)

    def _victim(self, batch: SchedulerOutput[J]) -> J:
        return self.running[-1]

    def _make_fit(self, batch: SchedulerOutput[J]) -> bool:
        """Whether it took no preemption. The oldest job is never preempted, so one always gets on."""
        is_whole = True
        while batch and not self.memory.fits(batch):
            victim, is_whole = self._victim(batch), False
            batch.discard(victim)
            if len(self.running) == 1:
                break
            self.memory.preempt(victim)
            victim.preemptions += 1
            self.requeue(victim)
        return is_whole
