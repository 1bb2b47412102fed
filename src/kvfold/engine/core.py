"""An engine's steps: schedule, one forward pass, and the next token of each request. It is for one thread."""

import dataclasses
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from kvfold.cache.auto import AutoRecipe, move_tokens
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.engine.kv_cache_manager import KVCacheManager, level_for_load
from kvfold.engine.memory import PoolMemory
from kvfold.engine.model_watch import Change, ModelWatch
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.engine.policies.policy import Policy
from kvfold.engine.sampler import argmax_rows, check_finite
from kvfold.engine.sequence import Sequence
from kvfold.engine.timing import StepTimes
from kvfold.models.probe import find_models
from kvfold.models.tokenization.prompts import vocabulary_of
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, SpillError, forget_frames, log_failure
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import EngineStats

_MOST_SCORED_LOGITS = 1 << 24  # of one pass, for prompts' log-probabilities
_MOST_RESTARTS = 8  # for changes of the model, with no new token in between


class EngineCore:
    def __init__(
        self,
        memory: PoolMemory,
        policy: Policy[Sequence],
        auto: AutoRecipe[KVCacheManager] | None,
        watch: ModelWatch | None,
        rebuild: Callable[[], tuple[KVCacheManager, AutoRecipe[KVCacheManager] | None]],
    ) -> None:
        """Without a `watch`, the model never changes. `rebuild` makes the caches for one that has."""
        self.memory, self.policy, self._auto, self._watch, self._rebuild = memory, policy, auto, watch, rebuild
        self._is_outdated = False
        self._restarts: weakref.WeakKeyDictionary[Sequence, Counter[int]] = weakref.WeakKeyDictionary()
        self._vocabulary = vocabulary_of(find_models(memory.caches.model)[0])
        self._caches, self._running_batch = memory.caches, memory.running_batch
        self.on_latency: Callable[[str, float], None] = lambda name, seconds: None
        self.on_batch: Callable[[SchedulerOutput[Sequence]], None] = lambda batch: None
        self.step_times = StepTimes()
        self._counts: Counter[str] = Counter()
        self._finished = Counter(stop=0, length=0, cancelled=0, error=0)
        self._ended: list[tuple[Sequence, str | Exception]] = []
        self._peak_bytes = self._peak_running = 0
        self._spill_has_failed = False
        self.stats = self._measure()

    @torch.inference_mode()
    def step(self, cancelled: list[Sequence], *, has_arrivals: bool) -> bool:
        """Whether it got on. If not, all that is left waits for the store or for time to pass."""
        policy, memory = self.policy, self.memory
        for sequence in cancelled:
            if not sequence.request.done:
                self.end(sequence, "cancelled")
        self._follow_model(is_thorough=has_arrivals)
        if self._ended:
            self.publish()
        if self._spill_has_failed and not self._running_batch:
            self._renew()
        if self._auto and (policy.running or policy.waiting):
            self._choose_level(self._auto)
        if memory.connector:
            memory.connector.expect(policy.waiting)
        was_settled = not memory.connector or not memory.connector.is_busy
        memory.has_refused = False
        batch = policy.plan(time.monotonic())
        self._peak_running = max(self._peak_running, len(policy.running))
        has_work = bool(batch or memory.replay_queue.due)
        for sequence in memory.replay_queue.due:
            batch.discard(sequence)
        if self._hand_over(batch) or has_work:
            self.on_batch(batch)
            self._run(batch)
            self._zip()
            self._hand_over(SchedulerOutput())
        elif was_settled and not (memory.connector and memory.connector.is_busy):
            self._fail_if_stuck()
        return self.publish() or has_work

    def _follow_model(self, *, is_thorough: bool) -> None:
        """Leaves no cache of an earlier model where a later request or the store could get it."""
        if not self._watch:
            return
        memory, policy = self.memory, self.policy
        try:
            change = self._watch.check(is_thorough=is_thorough)
            if is_thorough or change is not Change.NONE:
                self._caches.runner.refresh()
            if change is Change.NONE and not self._is_outdated:
                return
            self._is_outdated |= change is Change.MODEL
            if change is Change.UNDONE and not (self._is_outdated or policy.running or self._ended):
                return
            memory.mixed.update([*policy.running, *(sequence for sequence in policy.waiting if sequence.swapped)])
            for sequence in policy.waiting:
                memory.forget_load(sequence)
                sequence.lookup = None
            while memory.prefixes.evict():
                pass
            if memory.connector:
                memory.connector.unconfirmed.clear()
            if self._is_outdated:
                self._restart_all()
            if memory.connector:
                memory.connector.change_model(self._caches, self._watch.identity)
            self._is_outdated = False
        except Exception as error:  # the recipe or its calibration may not suit the model any more
            forget_frames(error)
            self._is_outdated = True
            for sequence in [*policy.running, *policy.waiting]:
                self.end(sequence, error)

    def _restart_all(self) -> None:
        """The new model prefills each request's prompt, and its reply so far."""
        memory, policy = self.memory, self.policy
        for sequence in policy.running[::-1]:
            memory.release(sequence)
            policy.requeue(sequence)
            self._restarts.setdefault(sequence, Counter())[sequence.output] += 1
        caches, self._auto = self._rebuild()
        self._use(caches)
        if memory.swap:
            memory.swap.caches = self._caches
        for sequence in list(policy.waiting):
            if sequence.swapped:
                sequence.swapped.file.close()
            sequence.swapped, sequence.incoming, sequence.checkpoint = None, None, 0
            if not sequence.output:
                sequence.hit = None
                sequence.request.prompt_logprobs.clear()
            sequence.max_output = min(sequence.max_output, max(self._caches.longest - sequence.prompt, 0))
            if len(sequence.ids) >= self._caches.longest:
                message = f"The model's context is now {self._caches.longest:,} tokens, and the request has more."
                self.end(sequence, ContextLengthError(message))
            elif self._restarts.get(sequence, Counter())[sequence.output] > _MOST_RESTARTS:
                self.end(
                    sequence,
                    Error("The model keeps changing while the prompt is prefilled. Change it between requests."),
                )

    def _use(self, caches: KVCacheManager) -> None:
        self._caches = caches
        self.memory.change_caches(caches)
        self.policy.context = dataclasses.replace(self.policy.context, footprint=caches.footprint)

    def _hand_over(self, batch: SchedulerOutput[Sequence]) -> bool:
        """Ends the requests that were only to be read, and have been. Returns whether there were any."""
        replay_queue = self.memory.replay_queue.due
        ready = [own for own in self.policy.running if own.kv_sender and not own.unread and own not in replay_queue]
        self._running_batch.detach(ready)
        for own in ready:
            batch.discard(own)
            try:
                assert own.kv_sender is not None
                assert own.kv_cache is not None
                own.kv_sender.send_the_rest(own.kv_cache)
            except Exception as error:
                forget_frames(error)
                self.end(own, error)
            else:
                self.end(own, "length")
        return bool(ready)

    def _choose_level(self, auto: AutoRecipe[KVCacheManager]) -> None:
        policy, memory, before = self.policy, self.memory, self._caches
        waiting = list(itertools.islice(policy.waiting, policy.max_running - len(policy.running)))
        # A conversation that goes on keeps the level of its cached prefix.
        may_upgrade = not policy.running and all(
            2 * memory.prefixes.find(own.salt, own.prompt_array).tokens < own.prompt for own in waiting
        )
        running_lens, waiting_lens = ([len(seq.ids) for seq in seqs] for seqs in (policy.running, waiting))
        caches = level_for_load(
            auto, None if may_upgrade else before.recipe, running_lens, waiting_lens, memory.capacity
        )
        if caches is before:
            return
        caches.runner.refresh()
        self._use(caches)
        self._running_batch.detach(policy.running)
        for own in list(policy.running):
            try:
                assert own.kv_cache is not None
                own.kv_cache = move_tokens(own.kv_cache, caches.empty(own.cached), caches.limits)
            except Exception as error:
                forget_frames(error)
                self.end(own, error)
        before.renew()

    def publish(self) -> bool:
        """The statistics first, so that whoever sees a request end also sees it counted."""
        connector = self.memory.connector
        if (connector and connector.unconfirmed) or (self._ended and not self.policy.running):
            self._follow_model(is_thorough=True)
        if connector and connector.unconfirmed:
            connector.confirm_writes()
        self.stats, ended, self._ended = self._measure(), self._ended, []
        for sequence, outcome in ended:
            if isinstance(outcome, Exception):
                sequence.request.publish(outcome=outcome)
            else:
                sequence.end(outcome)
        return bool(ended)

    def _run(self, batch: SchedulerOutput[Sequence]) -> None:
        for suspect in [own for own in (*batch.decodes, *batch.chunks) if own.is_suspect]:
            alone = (
                SchedulerOutput([], {suspect: batch.chunks[suspect]})
                if suspect in batch.chunks
                else SchedulerOutput([suspect])
            )
            batch.discard(suspect)
            self._attempt(alone)
        if long := self.memory.long:  # a pass has one set of rotary frequencies
            chunks = {sequence: count for sequence, count in batch.chunks.items() if sequence in long}
            apart = SchedulerOutput([sequence for sequence in batch.decodes if sequence in long], chunks)
            for sequence in (*apart.decodes, *apart.chunks):
                batch.discard(sequence)
            if apart:
                self._attempt(apart)
                # A failure may have sent some back to the queue.
                batch.decodes = [sequence for sequence in batch.decodes if sequence in self._running_batch]
        if batch:
            self._attempt(batch)

    def _attempt(self, batch: SchedulerOutput[Sequence]) -> None:
        try:
            self._pass(batch)
        except Exception as error:  # whatever it is, the other requests go on
            forget_frames(error)
            self._recover([*batch.decodes, *batch.chunks], error)

    def _pass(self, batch: SchedulerOutput[Sequence]) -> None:
        began, caches, running_batch = time.perf_counter(), self._caches, self._running_batch
        running_batch.arrange(batch.decodes)
        members = [(own, 1) for own in running_batch.rows] + self._chunks(batch)
        batches = []
        if running_batch.batch:
            batches.append(caches.begin(running_batch.batch, [own.ids[own.cached] for own in running_batch.rows]))
        for own, count in members[len(running_batch.rows) :]:
            assert own.kv_cache is not None
            batches.append(caches.begin(own.kv_cache, own.next_ids(count), own.cached + own.unread))
            # A replay may yet cut what the last chunk has stored.
            if own.kv_sender and count == own.unread and not caches.zipped(own.prompt, own.hit):
                batches[-1].on_layer_stored = own.kv_sender.send_layer
        wanted: list[int] = []
        spans, end = [], 0
        for own, count in members:
            end += count
            kept = own.logits_needed(count)
            spans.append(slice(len(wanted), len(wanted) + kept))
            wanted += range(end - kept, end)
        logits = caches.runner.forward(batches, wanted, caches.long_from if members[0][0] in self.memory.long else 0)

        # Only now does anything change, and a failure from here on is that of one batch.
        failed = self._commit(batches, list(batch.chunks))
        rate = self.memory.prefill_rate if batch.chunks else self.memory.decode_rate
        rate.add(time.perf_counter() - began, end)
        self.step_times.add(len(batch.decodes), end - len(batch.decodes), time.perf_counter() - began)
        self._counts["steps"] += 1
        argmaxes = argmax_rows(logits)
        outcomes: dict[Sequence, str | Exception] = {}
        for (own, count), span in zip(members, spans, strict=True):
            try:
                if own in failed:
                    continue
                if reason := self._advance(own, count, logits[span], argmaxes[span]):
                    outcomes[own] = reason
            except Exception as error:
                forget_frames(error)
                outcomes[own] = error
        if outcomes:  # or else `publish` sees the same
            self._peak_bytes = max(self._peak_bytes, self.memory.used_bytes)
            running_batch.detach(outcomes)
        for own, outcome in outcomes.items():
            self.end(own, outcome)
        for sequence, _ in members[::-1]:
            if len(sequence.ids) == caches.long_from and sequence not in self.memory.long and sequence in running_batch:
                self._restart_as_long(sequence)

    def _restart_as_long(self, sequence: Sequence) -> None:
        """From its next token on, all of its keys have other rotary frequencies."""
        if kv_cache := self.memory.release(sequence):
            self.memory.offer(sequence, kv_cache, is_last=True)
        sequence.checkpoint = 0
        self.policy.requeue(sequence)

    def _chunks(self, batch: SchedulerOutput[Sequence]) -> list[tuple[Sequence, int]]:
        """The planned chunks, cut where a cache is kept or compressed, and so that their logits stay small."""
        chunks, scoring = [], sum(sequence.lacks_prompt_logprobs for sequence in batch.chunks)
        for sequence, count in batch.chunks.items():
            stops = sequence.checkpoint, self._caches.zipped(sequence.prompt, sequence.hit)
            counts = [count, *(stop - sequence.cached for stop in stops if stop > sequence.cached)]
            if sequence.lacks_prompt_logprobs and not sequence.grain:
                counts.append(max(_MOST_SCORED_LOGITS // self._vocabulary // scoring, PAGE_TOKENS))
            chunks.append((sequence, max(min(counts), self.memory.first_pass_tokens(sequence) - sequence.cached)))
        return chunks

    def _commit(self, batches: list[ForwardBatch], readers: list[Sequence]) -> set[Sequence]:
        """Returns those for which it failed."""
        running_batch, failed = self._running_batch, set()
        owners = [list(running_batch.rows)] * bool(running_batch.rows) + [[reader] for reader in readers]
        for own in owners:
            try:
                kv_cache = batches.pop(0).commit()
            except Exception as error:
                forget_frames(error)
                failed.update(own)
                self._recover(own, error)
                continue
            running_batch.replace(own[0], kv_cache)
        return failed

    def _advance(self, sequence: Sequence, count: int, logits: Tensor, argmaxes: list[int]) -> str | None:
        before, was_reading = sequence.cached, sequence.unread > 0
        sequence.cached, sequence.unread = before + count, max(sequence.unread - count, 0)
        self._counts["recomputed"] += max(min(sequence.cached, sequence.furthest) - before, 0)
        if sequence.cached > sequence.furthest:
            self._counts["read"] += max(min(sequence.cached, sequence.prompt) - max(before, sequence.furthest), 0)
            sequence.furthest, sequence.is_suspect = sequence.cached, False
        is_cut_here = was_reading and sequence.cached == self._caches.zipped(sequence.prompt, sequence.hit)
        check_finite(argmaxes)
        if was_reading and not (is_cut_here and self.memory.replay_queue.add(sequence)):
            self._offer_prompt(sequence)
        if sequence.cached == len(sequence.ids):
            now = time.monotonic()
            if sequence.first_token_at is None:
                sequence.first_token_at = now
                self.on_latency("first_token", now - sequence.arrival)
            else:
                self.on_latency("between_tokens", now - sequence.last_token_at)
            sequence.last_token_at = now
            self._counts["generated"] += sequence.max_output > 0
        return sequence.advance(logits, argmaxes)

    def _offer_prompt(self, sequence: Sequence) -> None:
        if not sequence.output and (not sequence.unread or sequence.cached == sequence.checkpoint):
            assert sequence.kv_cache is not None
            self.memory.offer(sequence, sequence.kv_cache, is_last=False)

    def _zip(self) -> None:
        """Gives the scorer's replay a chunk's worth of this step."""
        if not (sequence := next(iter(self.memory.replay_queue.due), None)):
            return
        try:
            self._running_batch.detach([sequence])
            if self.memory.replay_queue.advance(sequence, self._caches, self.policy.chunk_tokens):
                sequence.checkpoint = sequence.cached
                self._offer_prompt(sequence)
        except Exception as error:
            forget_frames(error)
            self._recover([sequence], error)

    def _recover(self, involved: list[Sequence], error: Exception) -> None:
        """A request fails only for a pass that it had to itself. The others are tried again, each alone."""
        involved = [sequence for sequence in involved if sequence in self._running_batch]
        self._spill_has_failed |= isinstance(error, SpillError)
        if len(involved) == 1:
            self.end(involved[0], error)
            return
        self._running_batch.detach(involved)
        for sequence in reversed(involved):
            sequence.is_suspect = True
            if not sequence.kv_cache or not sequence.kv_cache.is_intact:
                self.memory.release(sequence)
                self.policy.requeue(sequence)

    def _renew(self) -> None:
        """A dead worker or a damaged spill file would fail every later request in the same pool."""
        while self.memory.prefixes.evict():
            pass
        if not (self.memory.connector and self.memory.connector.is_busy):
            for sequence in self.policy.waiting:
                self.memory.forget_load(sequence)
            self._caches.renew()
            self._spill_has_failed = False

    def _fail_if_stuck(self) -> None:
        """A request that lacks room with the whole pool to itself would wait for ever."""
        policy, memory = self.policy, self.memory
        stuck = policy.running or [sequence for sequence in policy.waiting if not sequence.is_fetching][:1]
        if memory.has_refused and len(stuck) == 1 and not memory.give_up_load():
            error = CacheFullError(f"The request has outgrown the KV memory of {format_size(memory.capacity)}.")
            self.end(stuck[0], error)

    def end(self, sequence: Sequence, outcome: str | Exception) -> None:
        """Frees all that it holds. Its caller hears of it at the next `publish`."""
        memory, has_failed = self.memory, isinstance(outcome, Exception)
        sequence.has_stopped = outcome == "stop"
        self.policy.remove(sequence)
        memory.forget_load(sequence)
        kv_cache = memory.release(sequence)
        if sequence.swapped:
            sequence.swapped.file.close()
        sequence.swapped = sequence.lookup = None
        self._finished["error" if has_failed else str(outcome)] += 1
        self._ended.append((sequence, outcome))
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            log_failure(outcome)
        if kv_cache and not has_failed:
            memory.offer(sequence, kv_cache, is_last=True)
        self.on_latency("request", time.monotonic() - sequence.arrival)

    def _measure(self) -> EngineStats:
        memory, counts = self.memory, self._counts
        used, running = memory.used_bytes, memory.held_by(self._running_batch)
        self._peak_bytes = max(self._peak_bytes, used)
        return EngineStats(
            kv_memory=memory.capacity,
            running_bytes=running,
            cached_bytes=max(used - running, 0),
            peak_bytes=self._peak_bytes,
            bytes_16bit=sum(
                kv_cache.bytes_16bit(kv_cache.padding_mask.live_counts) for kv_cache in self._running_batch
            ),
            running=len(self.policy.running),
            peak_running=self._peak_running,
            waiting=len(self.policy.waiting),
            steps=counts["steps"],
            read_tokens=counts["read"],
            generated_tokens=counts["generated"],
            recomputed_tokens=counts["recomputed"],
            swapped_bytes=memory.swapped_bytes,
            hit_tokens={"pool": 0, **memory.hit_tokens},
            hits={"pool": 0, **memory.hits},
            preemptions=dict(memory.preemptions),
            finished=dict(self._finished),
            kernel=self._caches.kv_config.kernel_name,
            recipe=self._caches.recipe_name,
            decoder=self._caches.runner.decoder_name,
        )
