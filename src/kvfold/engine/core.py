"""`EngineCore`, which runs an engine's steps: it follows the model, schedules and executes. It is not thread-safe."""

import dataclasses
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable

import torch

from kvfold.cache.auto import AutoRecipe, move_tokens
from kvfold.engine.executor import Executor
from kvfold.engine.kv_cache_manager import KVCacheManager, level_for_load
from kvfold.engine.ledger import Ledger
from kvfold.engine.memory import PoolMemory
from kvfold.engine.model_watch import Change, ModelWatch
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.engine.policies.policy import Policy
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.speculator import Speculator
from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, forget_frames
from kvfold.utils.sizes import format_size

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
        self._speculator, self._is_outdated, self._running_batch = speculator, False, memory.running_batch
        self._restarts: weakref.WeakKeyDictionary[Sequence, Counter[int]] = weakref.WeakKeyDictionary()
        self.on_batch: Callable[[SchedulerOutput[Sequence]], None] = lambda scheduler_output: None
        self.ledger = Ledger(memory, policy, speculator)
        self.executor = Executor(memory, policy, speculator, self.ledger)
        self.stats = self.ledger.stats()

    @torch.inference_mode()
    def step(self, cancelled: list[Sequence], *, has_arrivals: bool) -> bool:
        """Run one step. Returns False if no request made progress, because all wait for the store or for a deadline."""
        policy, memory = self.policy, self.memory
        for seq in cancelled:
            if not seq.request.done:
                self.ledger.end(seq, "cancelled")
        self._follow_model(is_thorough=has_arrivals)
        if self.ledger.unpublished:
            self.publish()
        if self.executor.spill_has_failed and not self._running_batch:
            self._renew_pools()
        if self._auto and (policy.running or policy.waiting):
            self._choose_level(self._auto)
        if memory.connector:
            memory.connector.expect(policy.waiting)
        was_settled = not memory.connector or not memory.connector.is_busy
        memory.has_refused = False
        scheduler_output = policy.schedule(time.monotonic())
        self.ledger.record_running()
        has_work = bool(scheduler_output or memory.replay_queue.due)
        for seq in memory.replay_queue.due:
            scheduler_output.discard(seq)
        if self._send_prefilled(scheduler_output) or has_work:
            self.on_batch(scheduler_output)
            self.executor.execute(scheduler_output)
            self.executor.advance_replay()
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
                self.memory.kv_manager.runner.refresh()
                if self._speculator:
                    self._speculator.refresh()
            if change is Change.NONE and not self._is_outdated:
                return
            self._is_outdated |= change is Change.MODEL
            if change is Change.UNDONE and not (self._is_outdated or policy.running or self.ledger.unpublished):
                return
            memory.unshareable.update([*policy.running, *(seq for seq in policy.waiting if seq.swapped)])
            for seq in policy.waiting:
                memory.store_waits.forget(seq)
                seq.lookup = None
            while memory.prefix_cache.evict():
                pass
            if memory.connector:
                memory.connector.unconfirmed.clear()
            if self._is_outdated:
                self._restart_all()
            if memory.connector:
                memory.connector.change_model(self.memory.kv_manager, self._watch.identity)
            self._is_outdated = False
        except Exception as error:  # the recipe or its calibration may not suit the model any more
            forget_frames(error)
            self._is_outdated = True
            for seq in [*policy.running, *policy.waiting]:
                self.ledger.end(seq, error)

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
            memory.swap.kv_manager = kv_manager
        for seq in list(policy.waiting):
            if seq.swapped:
                seq.swapped.file.close()
            seq.swapped, seq.incoming, seq.checkpoint = None, None, 0
            if not seq.output_len:
                seq.hit = None
                seq.request.prompt_logprobs.clear()
            seq.max_output = min(seq.max_output, max(kv_manager.max_model_len - seq.prompt_len, 0))
            if len(seq.ids) >= kv_manager.max_model_len:
                message = f"The model's context is now {kv_manager.max_model_len:,} tokens, and the request has more."
                self.ledger.end(seq, ContextLengthError(message))
            elif self._restarts.get(seq, Counter())[seq.output_len] > _MOST_RESTARTS:
                self.ledger.end(
                    seq,
                    Error("The model keeps changing while the prompt is prefilled. Change it between requests."),
                )

    def _set_kv_manager(self, kv_manager: KVCacheManager) -> None:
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
                self.ledger.end(seq, error)
            else:
                self.ledger.end(seq, "length")
        return bool(ready)

    def _choose_level(self, auto: AutoRecipe[KVCacheManager]) -> None:
        """Move the running requests to the level of `auto` that suits the load."""
        policy, memory, previous = self.policy, self.memory, self.memory.kv_manager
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
                self.ledger.end(seq, error)
        previous.renew()

    def publish(self) -> bool:
        """Update `stats`, and then tell callers of the requests that have ended. Returns whether any had.

        In that order, whoever sees a request end also sees it counted.
        """
        connector = self.memory.connector
        if (connector and connector.unconfirmed) or (self.ledger.unpublished and not self.policy.running):
            self._follow_model(is_thorough=True)
        if connector and connector.unconfirmed:
            connector.confirm_writes()
        self.stats, ended, self.ledger.unpublished = self.ledger.stats(), self.ledger.unpublished, []
        for seq, outcome in ended:
            if isinstance(outcome, Exception):
                seq.request.publish(outcome=outcome)
            else:
                seq.end(outcome)
        return bool(ended)

    def _renew_pools(self) -> None:
        """Start new pools, since a dead worker or a damaged spill file would fail every later request."""
        while self.memory.prefix_cache.evict():
            pass
        if not (self.memory.connector and self.memory.connector.is_busy):
            for seq in self.policy.waiting:
                self.memory.store_waits.forget(seq)
            self.memory.kv_manager.renew()
            self.executor.spill_has_failed = False

    def _fail_if_stuck(self) -> None:
        """Fail a request that has no room with the whole pool to itself, and so would wait for ever."""
        policy, memory = self.policy, self.memory
        stuck = policy.running or [seq for seq in policy.waiting if not seq.is_fetching][:1]
        if memory.has_refused and len(stuck) == 1 and not memory.store_waits.give_up_load():
            error = CacheFullError(f"The request has outgrown the KV memory of {format_size(memory.capacity)}.")
            self.ledger.end(stuck[0], error)
