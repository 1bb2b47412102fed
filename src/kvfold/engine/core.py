"""`EngineCore`, which runs an engine's steps: schedule, one forward pass, and sampling. It is not thread-safe."""

import dataclasses
import functools
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from kvfold.cache.auto import AutoRecipe, move_tokens
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.layer_tokens import PendingTokens
from kvfold.cache.verification import VerificationBatch
from kvfold.engine.kv_cache_manager import KVCacheManager, level_for_load
from kvfold.engine.memory import PoolMemory
from kvfold.engine.model_watch import Change, ModelWatch
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.engine.policies.policy import Policy
from kvfold.engine.sampler import argmax_rows, check_finite
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.draft import Draft
from kvfold.engine.speculation.speculator import DecodeStep, Speculator, room_for_drafts
from kvfold.engine.timing import StepTimes
from kvfold.models.probe import find_models
from kvfold.models.tokenization.prompts import vocabulary_of
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, SpillError, forget_frames, log_failure
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import NATIVE, EngineStats

_MOST_SCORED_LOGITS = 1 << 24  # in one forward pass, for prompt log-probabilities
_MOST_RESTARTS = 8  # for changes of the model, with no new token in between


class EngineCore:
    def __init__(
        self,
        memory: PoolMemory,
        policy: Policy[Sequence],
        auto: AutoRecipe[KVCacheManager] | None,
        watch: ModelWatch | None,
        rebuild: Callable[[], tuple[KVCacheManager, AutoRecipe[KVCacheManager] | None]],
        speculator: Speculator | None,
    ) -> None:
        """`watch` is None if the model never changes. After a change, `rebuild` makes the new KV cache manager."""
        self.memory, self.policy, self._auto, self._watch, self._rebuild = memory, policy, auto, watch, rebuild
        self.speculator, self._is_outdated = speculator, False
        self._restarts: weakref.WeakKeyDictionary[Sequence, Counter[int]] = weakref.WeakKeyDictionary()
        self._vocabulary = vocabulary_of(find_models(memory.kv_manager.model)[0])
        self._kv_manager, self._running_batch = memory.kv_manager, memory.running_batch
        self.on_latency: Callable[[str, float], None] = lambda name, seconds: None
        self.on_batch: Callable[[SchedulerOutput[Sequence]], None] = lambda scheduler_output: None
        self.step_times = StepTimes()
        self._counts: Counter[str] = Counter()
        self._finished = Counter(stop=0, length=0, cancelled=0, error=0)
        self._to_publish: list[tuple[Sequence, str | Exception]] = []
        self._peak_bytes = self._peak_running = 0
        self._spill_has_failed = False
        self.stats = self._current_stats()

    @torch.inference_mode()
    def step(self, cancelled: list[Sequence], *, has_arrivals: bool) -> bool:
        """Run one step. Returns False if no request made progress, because all wait for the store or for a deadline."""
        policy, memory = self.policy, self.memory
        for seq in cancelled:
            if not seq.request.done:
                self.end(seq, "cancelled")
        self._follow_model(is_thorough=has_arrivals)
        if self._to_publish:
            self.publish()
        if self._spill_has_failed and not self._running_batch:
            self._renew_pools()
        if self._auto and (policy.running or policy.waiting):
            self._choose_level(self._auto)
        if memory.connector:
            memory.connector.expect(policy.waiting)
        was_settled = not memory.connector or not memory.connector.is_busy
        memory.has_refused = False
        scheduler_output = policy.schedule(time.monotonic())
        self._peak_running = max(self._peak_running, len(policy.running))
        has_work = bool(scheduler_output or memory.replay_queue.due)
        for seq in memory.replay_queue.due:
            scheduler_output.discard(seq)
        if self._send_prefilled(scheduler_output) or has_work:
            self.on_batch(scheduler_output)
            self._execute(scheduler_output)
            self._advance_replay()
            self._send_prefilled(SchedulerOutput())
        elif was_settled and not (memory.connector and memory.connector.is_busy):
            self._fail_if_stuck()
        return self.publish() or has_work

    def _follow_model(self, *, is_thorough: bool) -> None:
        """If the model has changed, drop every cache that a later request or the store could get from the old one."""
        if not self._watch:
            return
        memory, policy = self.memory, self.policy
        try:
            change = self._watch.check(is_thorough=is_thorough)
            if is_thorough or change is not Change.NONE:
                self._kv_manager.runner.refresh()
                if self.speculator:
                    self.speculator.refresh()
            if change is Change.NONE and not self._is_outdated:
                return
            self._is_outdated |= change is Change.MODEL
            if change is Change.UNDONE and not (self._is_outdated or policy.running or self._to_publish):
                return
            memory.unshareable.update([*policy.running, *(seq for seq in policy.waiting if seq.swapped)])
            for seq in policy.waiting:
                memory.forget_load(seq)
                seq.lookup = None
            while memory.prefix_cache.evict():
                pass
            if memory.connector:
                memory.connector.unconfirmed.clear()
            if self._is_outdated:
                self._restart_all()
            if memory.connector:
                memory.connector.change_model(self._kv_manager, self._watch.identity)
            self._is_outdated = False
        except Exception as error:  # the recipe or its calibration may not suit the model any more
            forget_frames(error)
            self._is_outdated = True
            for seq in [*policy.running, *policy.waiting]:
                self.end(seq, error)

    def _restart_all(self) -> None:
        """Requeue every running request, so that the new model prefills its prompt and its output so far."""
        memory, policy = self.memory, self.policy
        for seq in policy.running[::-1]:
            memory.release(seq)
            policy.requeue(seq)
            self._restarts.setdefault(seq, Counter())[seq.output_len] += 1
        kv_manager, self._auto = self._rebuild()
        self._set_kv_manager(kv_manager)
        if memory.swap:
            memory.swap.kv_manager = self._kv_manager
        for seq in list(policy.waiting):
            if seq.swapped:
                seq.swapped.file.close()
            seq.swapped, seq.incoming, seq.checkpoint = None, None, 0
            if not seq.output_len:
                seq.hit = None
                seq.request.prompt_logprobs.clear()
            seq.max_output = min(seq.max_output, max(self._kv_manager.max_model_len - seq.prompt_len, 0))
            if len(seq.ids) >= self._kv_manager.max_model_len:
                message = (
                    f"The model's context is now {self._kv_manager.max_model_len:,} tokens, and the request has more."
                )
                self.end(seq, ContextLengthError(message))
            elif self._restarts.get(seq, Counter())[seq.output_len] > _MOST_RESTARTS:
                self.end(
                    seq,
                    Error("The model keeps changing while the prompt is prefilled. Change it between requests."),
                )

    def _set_kv_manager(self, kv_manager: KVCacheManager) -> None:
        self._kv_manager = kv_manager
        self.memory.set_kv_manager(kv_manager)
        self.policy.context = dataclasses.replace(self.policy.context, footprint=kv_manager.footprint)

    def _send_prefilled(self, scheduler_output: SchedulerOutput[Sequence]) -> bool:
        """Send the KV of prefill-only requests that have been prefilled, and end them. Returns whether any were."""
        replaying = self.memory.replay_queue.due
        ready = [seq for seq in self.policy.running if seq.kv_sender and not seq.prefill_left and seq not in replaying]
        self._running_batch.detach(ready)
        for seq in ready:
            scheduler_output.discard(seq)
            try:
                assert seq.kv_sender is not None
                assert seq.kv_cache is not None
                seq.kv_sender.send_the_rest(seq.kv_cache)
            except Exception as error:
                forget_frames(error)
                self.end(seq, error)
            else:
                self.end(seq, "length")
        return bool(ready)

    def _choose_level(self, auto: AutoRecipe[KVCacheManager]) -> None:
        """Move the running requests to the level of `auto` that suits the load."""
        policy, memory, previous = self.policy, self.memory, self._kv_manager
        waiting = list(itertools.islice(policy.waiting, policy.max_running - len(policy.running)))
        # A conversation that goes on keeps the level of its cached prefix.
        may_upgrade = not policy.running and all(
            2 * memory.prefix_cache.find(seq.salt, seq.prompt_array).tokens < seq.prompt_len for seq in waiting
        )
        running_lens, waiting_lens = ([len(seq.ids) for seq in seqs] for seqs in (policy.running, waiting))
        kv_manager = level_for_load(
            auto, None if may_upgrade else previous.recipe, running_lens, waiting_lens, memory.capacity
        )
        if kv_manager is previous:
            return
        kv_manager.runner.refresh()
        self._set_kv_manager(kv_manager)
        self._running_batch.detach(policy.running)
        for seq in list(policy.running):
            try:
                assert seq.kv_cache is not None
                seq.kv_cache = move_tokens(seq.kv_cache, kv_manager.empty(seq.cached_len), kv_manager.limits)
            except Exception as error:
                forget_frames(error)
                self.end(seq, error)
        previous.renew()

    def publish(self) -> bool:
        """Update `stats`, and then tell callers of the requests that have ended. Returns whether any had.

        In that order, whoever sees a request end also sees it counted.
        """
        connector = self.memory.connector
        if (connector and connector.unconfirmed) or (self._to_publish and not self.policy.running):
            self._follow_model(is_thorough=True)
        if connector and connector.unconfirmed:
            connector.confirm_writes()
        self.stats, ended, self._to_publish = self._current_stats(), self._to_publish, []
        for seq, outcome in ended:
            if isinstance(outcome, Exception):
                seq.request.publish(outcome=outcome)
            else:
                seq.end(outcome)
        return bool(ended)

    def _execute(self, scheduler_output: SchedulerOutput[Sequence]) -> None:
        """Run the batch, in one forward pass unless some requests must run apart from the others."""
        for suspect in [seq for seq in (*scheduler_output.decodes, *scheduler_output.chunks) if seq.is_suspect]:
            alone = (
                SchedulerOutput([], {suspect: scheduler_output.chunks[suspect]})
                if suspect in scheduler_output.chunks
                else SchedulerOutput([suspect])
            )
            scheduler_output.discard(suspect)
            self._try_forward(alone)
        if long_rope := self.memory.long_rope:  # a forward pass has one set of rotary frequencies
            chunks = {seq: count for seq, count in scheduler_output.chunks.items() if seq in long_rope}
            long_rope_output = SchedulerOutput([seq for seq in scheduler_output.decodes if seq in long_rope], chunks)
            for seq in (*long_rope_output.decodes, *long_rope_output.chunks):
                scheduler_output.discard(seq)
            if long_rope_output:
                self._try_forward(long_rope_output)
                # A failure may have sent some back to the queue.
                scheduler_output.decodes = [seq for seq in scheduler_output.decodes if seq in self._running_batch]
        if scheduler_output:
            self._try_forward(scheduler_output)

    def _try_forward(self, scheduler_output: SchedulerOutput[Sequence]) -> None:
        drafts = []
        try:
            self._running_batch.arrange(scheduler_output.decodes)
            chunks = self._cut_chunks(scheduler_output)
            drafts = self._propose(scheduler_output, sum(count for _, count in chunks))
            self._forward(drafts, chunks)
        except Exception as error:  # whatever it is, the other requests go on
            forget_frames(error)
            if drafting := [draft.sequence for draft in drafts if draft.tokens]:
                log_failure(error, "A step with drafts, whose requests go on without them,")
            for seq in drafting:
                seq.allows_drafts = False
            self._recover([*scheduler_output.decodes, *scheduler_output.chunks], error, may_retry=bool(drafting))

    def _propose(self, scheduler_output: SchedulerOutput[Sequence], prefilled: int) -> list[Draft]:
        """Return a draft for each row of the decode batch, or none at all if the engine does not draft."""
        running_batch, kv_manager = self._running_batch, self._kv_manager
        if not (self.speculator and (kv_cache := running_batch.kv_cache)):
            return []
        rows = running_batch.rows
        step = DecodeStep(
            rows,
            kv_cache,
            kv_manager.mask_and_budget(kv_cache, 1, None)[1],
            room=min(room_for_drafts(len(rows), prefilled), self.policy.chunk_tokens - len(rows)),
            has_pending_prefills=bool(self.policy.waiting or running_batch.prefilling),
            longest_text=kv_manager.max_model_len if rows[0] in self.memory.long_rope else kv_manager.long_rope_from,
            is_native=kv_manager.runner.decoder_name == NATIVE,
            has_room=functools.partial(self.memory.has_room_for_drafts, scheduler_output),
        )
        return self.speculator.propose(step)

    def _begin_decodes(self, drafts: list[Draft]) -> ForwardBatch:
        kv_cache, rows, kv_manager = self._running_batch.kv_cache, self._running_batch.rows, self._kv_manager
        assert kv_cache is not None
        token_ids = [seq.ids[seq.cached_len] for seq in rows]
        if not any(draft.tokens or draft.sequence.draft_cache for draft in drafts):
            return kv_manager.begin(kv_cache, token_ids)
        budget = kv_manager.mask_and_budget(kv_cache, 1 + max(len(draft.tokens) for draft in drafts), None)[1]
        by_row = [[token, *draft.tokens] for token, draft in zip(token_ids, drafts, strict=True)]
        return VerificationBatch(kv_cache, budget, by_row, [seq.draft_cache for seq in rows])

    def _begin_chunk(self, seq: Sequence, count: int) -> ForwardBatch:
        assert seq.kv_cache is not None
        batch = self._kv_manager.begin(seq.kv_cache, seq.next_ids(count), seq.cached_len + seq.prefill_left)
        # A replay may yet cut what the last chunk has stored.
        if seq.kv_sender and count == seq.prefill_left and not self._kv_manager.replay_point(seq.prompt_len, seq.hit):
            batch.on_layer_stored = seq.kv_sender.send_layer
        return batch

    def _forward(self, drafts: list[Draft], chunks: list[tuple[Sequence, int]]) -> None:
        """Run one forward pass, commit its tokens to the caches, and sample."""
        began, kv_manager, running_batch = time.perf_counter(), self._kv_manager, self._running_batch
        rows, drafts_by_row = list(running_batch.rows), {draft.sequence: draft for draft in drafts}
        scheduled = [(seq, 1 + (len(drafts_by_row[seq].tokens) if drafts else 0)) for seq in rows] + chunks
        batches = [(rows, self._begin_decodes(drafts))] if rows else []
        batches += [([seq], self._begin_chunk(seq, count)) for seq, count in chunks]
        logit_tokens: list[int] = []
        spans, end = [], 0
        for seq, count in scheduled:
            end += count
            kept = count if count > 1 and seq in drafts_by_row else seq.logits_needed(count)
            spans.append(slice(len(logit_tokens), len(logit_tokens) + kept))
            logit_tokens += range(end - kept, end)
        rope_length = kv_manager.long_rope_from if scheduled[0][0] in self.memory.long_rope else 0
        logits = kv_manager.runner.forward([batch for _, batch in batches], logit_tokens, rope_length)
        verification = pending = None
        if isinstance(batches[0][1], VerificationBatch):  # which is committed once sampling has said what to keep
            verification = batches[0][1]
            pending = batches.pop(0)[1].finish_pass()[1]

        # Only now does anything change, and a failure from here on is that of one batch.
        failed = self._commit(batches)
        self._count_step(len(rows), end, time.perf_counter() - began, has_prefill=bool(chunks))
        argmaxes = argmax_rows(logits)
        outcomes: dict[Sequence, str | Exception] = {}
        for (seq, count), span in zip(scheduled, spans, strict=True):
            try:
                if seq in failed:
                    continue
                if draft := drafts_by_row.get(seq):
                    reason = self._verify(draft, logits[span], argmaxes[span])
                else:
                    reason = self._advance(seq, count, logits[span], argmaxes[span])
                if reason:
                    outcomes[seq] = reason
            except Exception as error:
                forget_frames(error)
                outcomes[seq] = error
        if verification and pending:
            failed |= self._store_accepted(verification, pending, drafts, outcomes)
        if self.speculator and drafts and failed.isdisjoint(rows):
            self.speculator.observe(drafts, None if chunks else time.perf_counter() - began)
        if outcomes:  # otherwise `publish` sees the same peak
            self._peak_bytes = max(self._peak_bytes, self.memory.used_bytes)
            running_batch.detach(outcomes)
        for seq, outcome in outcomes.items():
            self.end(seq, outcome)
        for seq, _ in scheduled[::-1]:
            if len(seq.ids) == kv_manager.long_rope_from and seq not in self.memory.long_rope and seq in running_batch:
                self._restart_as_long(seq)

    def _count_step(self, decodes: int, tokens: int, seconds: float, *, has_prefill: bool) -> None:
        (self.memory.prefill_rate if has_prefill else self.memory.decode_rate).add(seconds, tokens)
        self.step_times.add(decodes, tokens - decodes, seconds)
        self._counts["steps"] += 1
        self._counts["decode_steps"] += decodes

    def _verify(self, draft: Draft, logits: Tensor, argmaxes: list[int]) -> str | None:
        reason = draft.verify(lambda at: self._advance(draft.sequence, 1, logits[at : at + 1], argmaxes[at : at + 1]))
        self._counts["drafted"] += len(draft.tokens)
        self._counts["accepted"] += draft.accepted
        return reason

    def _store_accepted(
        self,
        batch: VerificationBatch,
        pending: PendingTokens,
        drafts: list[Draft],
        outcomes: dict[Sequence, str | Exception],
    ) -> set[Sequence]:
        """Commit a verification. Returns the sequences whose commit failed, which keep the tokens that they sampled."""
        try:
            batch.store_accepted(pending, [1 + draft.accepted for draft in drafts])
        except Exception as error:
            forget_frames(error)
            for draft in drafts:
                draft.sequence.cached_len, draft.sequence.draft_cache = draft.cached_len, None
            unfinished = [draft.sequence for draft in drafts if draft.sequence not in outcomes]
            self._recover(unfinished, error, may_retry=len(drafts) > 1)
            return {draft.sequence for draft in drafts}
        return set()

    def _restart_as_long(self, seq: Sequence) -> None:
        """Requeue a request that has reached `longrope`'s threshold, past which all its keys have other frequencies."""
        if kv_cache := self.memory.release(seq):
            self.memory.offer(seq, kv_cache, is_last=True)
        seq.checkpoint = 0
        self.policy.requeue(seq)

    def _cut_chunks(self, scheduler_output: SchedulerOutput[Sequence]) -> list[tuple[Sequence, int]]:
        """Return the prefill chunks, shortened to end at a checkpoint or a replay, and to bound their logits."""
        chunks, scoring = [], sum(seq.lacks_prompt_logprobs for seq in scheduler_output.chunks)
        for seq, count in scheduler_output.chunks.items():
            stops = *self._checkpoints(seq), self._kv_manager.replay_point(seq.prompt_len, seq.hit)
            counts = [count, *(stop - seq.cached_len for stop in stops if stop > seq.cached_len)]
            if seq.lacks_prompt_logprobs and not seq.chunk_alignment:
                counts.append(max(_MOST_SCORED_LOGITS // self._vocabulary // scoring, PAGE_TOKENS))
            chunks.append((seq, max(min(counts), self.memory.first_pass_tokens(seq) - seq.cached_len)))
        return chunks

    def _commit(self, batches: list[tuple[list[Sequence], ForwardBatch]]) -> set[Sequence]:
        """Commit each batch to the cache of its sequences, and drop it. Returns the sequences whose commit failed."""
        running_batch, failed = self._running_batch, set()
        while batches:
            sequences = batches[0][0]
            try:
                kv_cache = batches.pop(0)[1].commit()
            except Exception as error:
                forget_frames(error)
                failed.update(sequences)
                self._recover(sequences, error)
                continue
            running_batch.replace(sequences[0], kv_cache)
        return failed

    def _advance(self, seq: Sequence, count: int, logits: Tensor, argmaxes: list[int]) -> str | None:
        """Count `count` more cached tokens, and sample if the cache has them all. Returns any finish reason."""
        before, was_prefilling = seq.cached_len, seq.prefill_left > 0
        seq.cached_len, seq.prefill_left = before + count, max(seq.prefill_left - count, 0)
        self._counts["recomputed"] += max(min(seq.cached_len, seq.furthest) - before, 0)
        if seq.cached_len > seq.furthest:
            self._counts["prefilled"] += max(min(seq.cached_len, seq.prompt_len) - max(before, seq.furthest), 0)
            seq.furthest, seq.is_suspect = seq.cached_len, False
        is_cut_here = was_prefilling and seq.cached_len == self._kv_manager.replay_point(seq.prompt_len, seq.hit)
        check_finite(argmaxes)
        if was_prefilling and not (is_cut_here and self.memory.replay_queue.add(seq)):
            self._cache_prompt(seq)
        if seq.cached_len == len(seq.ids):
            now = time.monotonic()
            if seq.first_token_at is None:
                seq.first_token_at = now
                self.on_latency("first_token", now - seq.arrival)
            else:
                self.on_latency("between_tokens", now - seq.last_token_at)
            seq.last_token_at = now
            self._counts["generated"] += seq.max_output > 0
        return seq.advance(logits, argmaxes)

    def _checkpoints(self, seq: Sequence) -> list[int]:
        """Return the lengths within a prompt at which its cache is kept, if it cannot be cropped to them later."""
        kv_manager = self._kv_manager
        is_needed = kv_manager.resumes_within_prompts and not kv_manager.resumes_anywhere
        return [seq.checkpoint, seq.thinking_start] if is_needed else [seq.checkpoint]

    def _cache_prompt(self, seq: Sequence) -> None:
        if not seq.output_len and (not seq.prefill_left or seq.cached_len in self._checkpoints(seq)):
            assert seq.kv_cache is not None
            self.memory.offer(seq, seq.kv_cache, is_last=False)

    def _advance_replay(self) -> None:
        """Advance the first due replay by about one prefill chunk's worth of work."""
        if not (seq := next(iter(self.memory.replay_queue.due), None)):
            return
        try:
            self._running_batch.detach([seq])
            if self.memory.replay_queue.advance(seq, self._kv_manager, self.policy.chunk_tokens):
                seq.checkpoint = seq.cached_len
                self._cache_prompt(seq)
        except Exception as error:
            forget_frames(error)
            self._recover([seq], error)

    def _recover(self, involved: list[Sequence], error: Exception, *, may_retry: bool = False) -> None:
        """Retry each request of a failed pass alone and without drafts. One that already ran like that fails."""
        involved = [seq for seq in involved if seq in self._running_batch]
        self._spill_has_failed |= isinstance(error, SpillError)
        if len(involved) == 1 and not may_retry:
            self.end(involved[0], error)
            return
        self._running_batch.detach(involved)
        for seq in reversed(involved):
            seq.is_suspect, seq.draft_cache = True, None
            if not seq.kv_cache or not seq.kv_cache.is_intact:
                self.memory.release(seq)
                self.policy.requeue(seq)

    def _renew_pools(self) -> None:
        """Start new pools, since a dead worker or a damaged spill file would fail every later request."""
        while self.memory.prefix_cache.evict():
            pass
        if not (self.memory.connector and self.memory.connector.is_busy):
            for seq in self.policy.waiting:
                self.memory.forget_load(seq)
            self._kv_manager.renew()
            self._spill_has_failed = False

    def _fail_if_stuck(self) -> None:
        """Fail a request that has no room with the whole pool to itself, and so would wait for ever."""
        policy, memory = self.policy, self.memory
        stuck = policy.running or [seq for seq in policy.waiting if not seq.is_fetching][:1]
        if memory.has_refused and len(stuck) == 1 and not memory.give_up_load():
            error = CacheFullError(f"The request has outgrown the KV memory of {format_size(memory.capacity)}.")
            self.end(stuck[0], error)

    def end(self, seq: Sequence, outcome: str | Exception) -> None:
        """Finish a request and free its pages. Its caller is told at the next `publish`."""
        memory, has_failed = self.memory, isinstance(outcome, Exception)
        seq.has_stopped = outcome == "stop"
        self.policy.remove(seq)
        if self.speculator:
            self.speculator.finish(seq)
        memory.forget_load(seq)
        kv_cache = memory.release(seq)
        if seq.swapped:
            seq.swapped.file.close()
        seq.swapped = seq.lookup = None
        self._finished["error" if has_failed else str(outcome)] += 1
        self._to_publish.append((seq, outcome))
        if isinstance(outcome, Exception) and not isinstance(outcome, Error):
            log_failure(outcome)
        if kv_cache and not has_failed:
            memory.offer(seq, kv_cache, is_last=True)
        self.on_latency("request", time.monotonic() - seq.arrival)

    def _current_stats(self) -> EngineStats:
        memory, counts = self.memory, self._counts
        used, running = memory.used_bytes, memory.held_by(self._running_batch)
        running += sum(seq.draft_cache.nbytes for seq in self.policy.running if seq.draft_cache)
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
            decode_steps=counts["decode_steps"],
            drafted_tokens=counts["drafted"],
            accepted_tokens=counts["accepted"],
            read_tokens=counts["prefilled"],
            generated_tokens=counts["generated"],
            recomputed_tokens=counts["recomputed"],
            swapped_bytes=memory.swapped_bytes,
            hit_tokens={"pool": 0, **memory.hit_tokens},
            hits={"pool": 0, **memory.hits},
            preemptions=dict(memory.preemptions),
            finished=dict(self._finished),
            kernel=self._kv_manager.kv_config.kernel_name,
            recipe=self._kv_manager.recipe_name,
            decoder=self._kv_manager.runner.decoder_name,
        )
