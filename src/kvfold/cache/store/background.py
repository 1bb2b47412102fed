"""Keeps a tier's work off the caller's path, and its failures away from the caller."""

import contextlib
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from kvfold.cache.store.tier import Tier, TierError
from kvfold.utils.errors import StoreWarning

FIRST_PAUSE_SECONDS = 2.0
MOST_QUEUED_BYTES = 2 << 30

_LONGEST_PAUSE_SECONDS = 60.0
_MOST_JOBS = 1024

T = TypeVar("T")


def warn(message: str) -> None:
    # Even where warnings are errors, a tier must not take its caller down.
    with contextlib.suppress(StoreWarning):
        warnings.warn(message, StoreWarning, stacklevel=2)


class CircuitBreaker:
    """Leaves a tier alone for a while after it fails. A tier that only cannot be written is still read."""

    def __init__(self, tier: Tier) -> None:
        self.tier, self.failures = tier, 0
        self._paused_until = {"read": 0.0, "write": 0.0}
        self._failed_at: str | None = None
        self._pause, self._lock = FIRST_PAUSE_SECONDS, threading.Lock()

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until["write"]

    def attempt(
        self, action: str, call: Callable[[], T], otherwise: T, *, proves: bool = True, is_optional: bool = False
    ) -> T:
        """Return `call()`, or `otherwise` if the tier is paused or fails. With `proves`, success ends the backoff.

        An optional call only keeps statistics or the order of eviction, so a tier that refuses it has not failed.
        """
        if time.monotonic() < self._paused_until[action]:
            return otherwise
        try:
            result = call()
        except TierError as error:
            if not (is_optional and error.is_refusal):
                self.fail(action, str(error))
            return otherwise
        if proves and self._failed_at in (action, "read"):
            self._failed_at, self._pause = None, FIRST_PAUSE_SECONDS
        return result

    def fail(self, action: str, cause: str) -> None:
        with self._lock:
            for paused in {action, "write"}:
                self._paused_until[paused] = time.monotonic() + self._pause
            is_new, self._failed_at = self._failed_at is None, self._failed_at or action
            self._pause, self.failures = min(2 * self._pause, _LONGEST_PAUSE_SECONDS), self.failures + 1
        if is_new:
            warn(
                f"Cannot {action} the store at {self.tier.where}: {cause}. kvfold goes on, and will try it again later."
            )


class Lane:
    """Runs jobs in order, on a thread that exists only while there are some. The interpreter waits for it at exit."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Callable[[], object], int, threading.Event]] = deque()
        self._bytes, self._changed = 0, threading.Condition()

    def submit(self, job: Callable[[], object], size: int = 0, patience: float = 0.0) -> threading.Event | None:
        """Queue a job. Returns an event that is set once it is done, or None if the queue stayed full too long."""

        def has_room() -> bool:
            return len(self._jobs) < _MOST_JOBS and (
                not size or not self._bytes or self._bytes + size <= MOST_QUEUED_BYTES
            )

        with self._changed:
            if not self._changed.wait_for(has_room, patience):
                return None
            self._jobs.append((job, size, done := threading.Event()))
            self._bytes += size
            if len(self._jobs) > 1:
                return done
        try:
            threading.Thread(target=self._run, name="kvfold-store", daemon=False).start()
        except RuntimeError:  # the interpreter is ending
            self._run()
        return done

    def _run(self) -> None:
        while True:
            try:
                self._jobs[0][0]()
            except Exception as error:  # such as the cache's own spill file failing; there is no caller to tell
                warn(f"The store has given up a write: {error}")
            with self._changed:
                size, done = self._jobs.popleft()[1:]
                self._bytes -= size
                done.set()
                self._changed.notify_all()
                if not self._jobs:
                    return

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)
