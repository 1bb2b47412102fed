"""`Ledger`, which ends an engine's requests and keeps the counts behind its statistics."""

import time
from collections import Counter
from collections.abc import Callable

from kvfold.engine.memory import PoolMemory
from kvfold.engine.policies.policy import Policy
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.speculator import Speculator
from kvfold.utils.errors import Error, log_failure
from kvfold.utils.stats import EngineStats


class Ledger:
    def __init__(self, memory: PoolMemory, policy: Policy[Sequence], speculator: Speculator | None) -> None:
        self.memory, self.policy, self._speculator = memory, policy, speculator
        self.on_latency: Callable[[str, float], None] = lambda name, seconds: None
        self.counts: Counter[str] = Counter()
        self.unpublished: list[tuple[Sequence, str | Exception]] = []
        """The requests that have ended, and whose callers have not been told yet."""
        self._finished = Counter(stop=0, length=0, cancelled=0, error=0)
        self._peak_bytes = self._peak_running = 0

    def record_running(self) -> None:
        self._peak_running = max(self._peak_running, len(self.policy.running))

    def record_memory(self) -> None:
        self._peak_bytes = max(self._peak_bytes, self.memory.used_bytes)

    def end(self, seq: Sequence, outcome: str | Exception) -> None:
        """Finish a request and free its pages. Its caller is told at the core's next `publish`."""
        memory, has_failed = self.memory, isinstance(outcome, Exception)
        seq.has_stopped = outcome == "stop"
        self.policy.remove(seq)
        if self._speculator:
            self._speculator.finish(seq)
        memory.store_waits.forget(seq)
        kv_cache = memory.release(seq)
        if seq.swapped:
            seq.swapped.file.close()
        seq.swapped = seq.lookup = None
        self._finished["error" if has_failed else str(outcome)] += 1
        self.unpublished.append((seq, outcome))
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            log_failure(outcome)
        if kv_cache and not has_failed:
            memory.offer(seq, kv_cache, is_last=True)
        self.on_latency("request", time.monotonic() - seq.arrival)

    def stats(self) -> EngineStats:
        memory, counts = self.memory, self.counts
        used, running = memory.used_bytes, memory.held_by(memory.running_batch)
        running += sum(seq.draft_cache.nbytes for seq in self.policy.running if seq.draft_cache)
        self._peak_bytes = max(self._peak_bytes, used)
        return EngineStats(
            kv_memory=memory.capacity,
            running_bytes=running,
            cached_bytes=max(used - running, 0),
            peak_bytes=self._peak_bytes,
            bytes_16bit=sum(
                kv_cache.bytes_16bit(kv_cache.padding_mask.live_counts) for kv_cache in memory.running_batch
            ),
            running=len(self.policy.running),
            peak_running=self._peak_running,
            waiting=len(self.policy.waiting),
            steps=counts["steps"],
            decode_steps=counts["decode_steps"],
            drafted_tokens=counts["drafted"],
            accepted_tokens=counts["accepted"],
            read_tokens=counts["prefilled"],
            generated_tokens=counts["generated"],
            blended_tokens=counts["blended"] + memory.continued_tokens,
            recomputed_tokens=counts["recomputed"],
            swapped_bytes=memory.swapped_bytes,
            hit_tokens={"pool": 0, **memory.hit_tokens},
            hits={"pool": 0, **memory.hits},
            preemptions=dict(memory.preemptions),
            finished=dict(self._finished),
            kernel=memory.kv_manager.kv_config.kernel_name,
            recipe=memory.kv_manager.recipe_name,
            decoder=memory.kv_manager.runner.decoder_name,
        )
