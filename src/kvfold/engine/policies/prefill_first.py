"""The scheduler of the first vLLM (arXiv 2309.06180), as Vidur models it."""

from kvfold.engine.policies.jobs import J, SchedulerOutput
from kvfold.engine.policies.policy import Policy


class PrefillFirst(Policy[J]):
    """Whole prompts are prefilled in separate steps, during which no request decodes."""

    allows_drafts = True

    def schedule(self, now: float) -> SchedulerOutput[J]:
        batch: SchedulerOutput[J] = SchedulerOutput()
        self._add_whole([job for job in self.running if job.prefill_left], batch)
        longest = max(batch.chunks.values(), default=0)
        for head in self._queue_heads():
            padded = max(longest, head.prompt_len + head.output_len)
            if batch and (len(batch.chunks) + 1) * padded > self.settings.batch_tokens:
                break
            if self._admit(head, batch):
                longest = padded
                if head.prefill_left:
                    self._add_whole([head], batch)
        if batch.chunks:
            self._make_fit(batch)
        if not batch:
            self._add_whole(self.running, batch)
            self._make_fit(batch)
        return batch
