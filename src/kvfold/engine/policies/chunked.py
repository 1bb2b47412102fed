"""Chunked prefill, after Sarathi-Serve (arXiv 2403.02310). Today's vLLM does much the same."""

from kvfold.engine.policies.jobs import J, SchedulerOutput
from kvfold.engine.policies.policy import Policy


class Chunked(Policy[J]):
    """A step has a token budget. Each decode takes one token, and unfinished and new prefills share the rest."""

    allows_drafts = True

    def schedule(self, now: float) -> SchedulerOutput[J]:
        return self._share_out(self.running)

    def _share_out(self, jobs: list[J]) -> SchedulerOutput[J]:
        batch = SchedulerOutput([job for job in jobs if not job.prefill_left])
        if len(batch.decodes) < len(jobs):
            for job in jobs:
                if job.prefill_left:
                    self._add(job, batch)
        if not self._make_fit(batch):
            return batch
        before = len(self.running)
        for head in self._queue_heads() if self.waiting else ():
            if self._budget(batch) <= 0 or (self._admit(head, batch) and not self._add(head, batch)):
                break
        if len(self.running) > before:
            self._make_fit(batch)
        return batch

    def _budget(self, batch: SchedulerOutput[J]) -> int:
        return self.chunk_tokens - len(batch.decodes) - sum(batch.chunks.values())

    def _add(self, job: J, batch: SchedulerOutput[J]) -> bool:
        """Add the job's decode or next chunk to the batch. Returns False if the budget has no room for it."""
        if not job.prefill_left:
            batch.decodes.append(job)
            return True
        budget = self._budget(batch)
        count = job.chunk(budget)
        # A chunk that cannot be cut may overdraw the budget, as long as it is the only one.
        if count <= 0 or (count > budget and batch.chunks):
            return False
        batch.chunks[job] = count
        return True
