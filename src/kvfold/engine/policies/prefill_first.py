"""The scheduler of the first vLLM (arXiv 2309.06180), as Vidur models it."""

from kvfold.engine.policies.jobs import J, SchedulerOutput
from kvfold.engine.policies.policy import Policy


class PrefillFirst(Policy[J]):
    """Whole prompts get steps of their own, and all replies stand still meanwhile."""

    def plan(self, now: float) -> SchedulerOutput[J]:
        batch: SchedulerOutput[J] = SchedulerOutput()
        self._add_whole([job for job in self.running if job.unread], batch)
        longest = max(batch.chunks.values(), default=0)
        for head in self._queue_heads():
            padded = max(longest, head.prompt + head.output)
            if batch and (len(batch.chunks) + 1) * padded > self.settings.batch_tokens:
                break
            if self._admit(head, batch):
                longest = padded
                if head.unread:
                    self._add_whole([head], batch)
        if batch.chunks:
            self._make_fit(batch)
        if not batch:
            self._add_whole(self.running, batch)
            self._make_fit(batch)
        return batch
