"""What all policies share: the queue, admission in order, and preempting the newest."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic

from kvfold.scheduling.jobs import Batch, J, Memory

_SPARE_SHARE = 100  # admission leaves a hundredth of the memory for the others to grow


class Policy(ABC, Generic[J]):
    def __init__(self, memory: Memory[J], *, max_running: int, chunk_tokens: int) -> None:
        self.memory, self.max_running, self.chunk_tokens = memory, max_running, chunk_tokens
        self.waiting: deque[J] = deque()
        self.running: list[J] = []
        """Those that hold memory, oldest first."""

    def add(self, job: J) -> None:
        self.waiting.append(job)

    def remove(self, job: J) -> None:
        """For a job that has ended, in whatever way."""
        (self.running if job in self.running else self.waiting).remove(job)

    def requeue(self, job: J) -> None:
        """For a running job that has lost its memory."""
        self.running.remove(job)
        self.waiting.appendleft(job)

    @abstractmethod
    def plan(self, now: float) -> Batch[J]:
        """The next step, which fits in memory. It may be empty."""

    def _admit_next(self, batch: Batch[J]) -> J | None:
        """The head of the queue, if there is room for it. It is not yet in the batch."""
        if not self.waiting or len(self.running) >= self.max_running:
            return None
        spare = self.memory.capacity // _SPARE_SHARE if self.running else 0
        if not self.memory.admit(self.waiting[0], batch, spare):
            return None
        self.running.append(self.waiting.popleft())
        return self.running[-1]

    def _make_fit(self, batch: Batch[J]) -> bool:
        """Whether it took no preemption. The oldest job is never preempted, so one always gets on."""
        is_whole = True
        while batch and not self.memory.fits(batch):
            victim, is_whole = self.running[-1], False
            batch.discard(victim)
            if len(self.running) == 1:
                break
            self.memory.preempt(victim)
            victim.preemptions += 1
            self.requeue(victim)
        return is_whole
