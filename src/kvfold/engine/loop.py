"""The thread that runs an engine's steps, and the queues through which other threads reach it."""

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

    def start(self, core: EngineCore) -> None:
        self.core = core
        self._thread = threading.Thread(target=self._run, name="kvfold-engine", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    @property
    def _waiting(self) -> int:
        return max(sum(not sequence.request.done for sequence in self._live) - len(self.core.policy.running), 0)

    def stats(self) -> EngineStats:
        with self._changed:
            running = len(self.core.policy.running)
            return dataclasses.replace(self.core.stats, running=running, waiting=self._waiting)

    def submit(
        self, sequences: list[Sequence], max_waiting: int | None, owner: object, *, in_waves: bool = False
    ) -> None:
        """Queue all the sequences or, with QueueFullError, none. They keep `owner` alive until they end.

        With `in_waves`, they are one request's choices, and leave running slots for other requests.
        """
        with self._changed:
            if self._is_closing:
                raise InputError("This engine is closed. Make a new one.")
            policy = self.core.policy
            if max_waiting is not None and self._live:
                # Requests that have only just arrived may well run at once.
                free = 0 if self.core.stats.waiting else max(policy.max_running - len(policy.running), 0)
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
            policy = self.core.policy
            free_slots = policy.max_running - len(policy.running) - len(policy.waiting) - len(arrived)
            # Only the core ends a sequence, so one that is cancelled while it is held goes there too.
            arrived += [sequence for sequence in cancelled if self._waves.remove(sequence)]
            arrived += self._waves.release(free_slots)
        for sequence in arrived:
            self.core.policy.add(sequence)
        made_progress = self.core.step(cancelled, has_arrivals=bool(arrived))
        with self._changed:
            if len(self._live) > len(self.core.policy.running) + len(self.core.policy.waiting) + len(self._arrived):
                self._live = {sequence for sequence in self._live if not sequence.request.done}
            if not made_progress:
                self._changed.wait_for(lambda: self._cancelled or self._is_woken, _RETRY_SECONDS)
        return True

    def close(self, timeout: float | None) -> None:
        """Refuse new requests, and cancel those that have not finished after `timeout` seconds."""
        with self._changed:
            self._is_closing = self.core.policy.is_flushing = True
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
        memory = self.core.memory
        if memory.connector:
            memory.connector.flush()
        while memory.prefix_cache.evict():
            pass
        self.core.publish()
        memory.kv_manager.renew()
