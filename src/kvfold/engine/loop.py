"""The thread that runs an engine's steps, and what other threads hand to it."""

import dataclasses
import functools
import threading

from kvfold.engine.core import EngineCore
from kvfold.engine.sequence import Sequence
from kvfold.engine.waves import Waves
from kvfold.utils.errors import Error, InputError, QueueFullError, log_failure
from kvfold.utils.stats import EngineStats

_RETRY_SECONDS = 0.01


class EngineLoop:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._arrived: list[Sequence] = []
        self._waves: Waves[Sequence] = Waves()
        self._cancelled: list[Sequence] = []
        self._live: set[Sequence] = set()
        self._is_woken = self._is_closing = False
        self.failure: BaseException | None = None

    def start(self, runner: EngineCore) -> None:
        self.runner = runner
        self._thread = threading.Thread(target=self._run, name="kvfold-engine", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    @property
    def _waiting(self) -> int:
        return max(sum(not own.request.done for own in self._live) - len(self.runner.policy.running), 0)

    def stats(self) -> EngineStats:
        with self._changed:
            running = len(self.runner.policy.running)
            return dataclasses.replace(self.runner.stats, running=running, waiting=self._waiting)

    def submit(
        self, sequences: list[Sequence], max_waiting: int | None, owner: object, *, in_waves: bool = False
    ) -> None:
        """All or none. Until they end, they keep their `owner` alive. With `in_waves`, they leave slots for others."""
        with self._changed:
            if self._is_closing:
                raise InputError("This engine is closed. Make a new one.")
            policy = self.runner.policy
            if max_waiting is not None and self._live:
                # Those that have only just arrived may well run at once.
                free = 0 if self.runner.stats.waiting else max(policy.max_running - len(policy.running), 0)
                if (waiting := self._waiting) + len(sequences) > max_waiting + free:
                    raise QueueFullError(f"{waiting} requests are waiting already. Try again later.")
            for sequence in sequences:
                sequence.request.on_cancel = functools.partial(self._cancel, sequence, owner)
            if in_waves:
                self._waves.add(sequences)
            else:
                self._arrived += sequences
            self._live.update(sequences)
            self._is_woken = True
            self._changed.notify()

    def _cancel(self, sequence: Sequence, owner: object = None) -> None:
        with self._changed:
            self._cancelled.append(sequence)
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException as error:
            log_failure(error, "The engine")
            with self._changed:
                self.failure, self._is_closing = error, True
            for sequence in self._live:
                if not sequence.request.done:
                    sequence.request.publish(outcome=Error(f"The engine has stopped with {type(error).__name__}."))

    def _step(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._live or self._is_closing)
            if not self._live:
                return False
            arrived, cancelled = self._arrived, list(dict.fromkeys(self._cancelled))
            self._arrived, self._cancelled, self._is_woken = [], [], False
            policy = self.runner.policy
            free_slots = policy.max_running - len(policy.running) - len(policy.waiting) - len(arrived)
            # Only the runner ends a sequence, so one that is cancelled while it is held goes there too.
            arrived += [sequence for sequence in cancelled if self._waves.remove(sequence)]
            arrived += self._waves.release(free_slots)
        for sequence in arrived:
            self.runner.policy.add(sequence)
        has_moved = self.runner.step(cancelled, has_arrivals=bool(arrived))
        with self._changed:
            if len(self._live) > len(self.runner.policy.running) + len(self.runner.policy.waiting) + len(self._arrived):
                self._live = {sequence for sequence in self._live if not sequence.request.done}
            if not has_moved:
                self._changed.wait_for(lambda: self._cancelled or self._is_woken, _RETRY_SECONDS)
        return True

    def close(self, timeout: float | None) -> None:
        """Takes no more requests, and cancels those that have not finished in time."""
        with self._changed:
            self._is_closing = self.runner.policy.is_flushing = True
            self._changed.notify()
        if threading.current_thread() is self._thread:
            return
        try:
            self._thread.join(timeout)
        finally:
            with self._changed:
                self._cancelled += self._live
                self._changed.notify()
        self._thread.join()
        memory = self.runner.memory
        if memory.connector:
            memory.connector.flush()
        while memory.prefixes.evict():
            pass
        self.runner.publish()
        memory.caches.renew()
