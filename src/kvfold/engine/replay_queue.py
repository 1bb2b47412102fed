"""Spreads a scorer's replay over an engine's steps, so that the other requests keep decoding."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.replay import LEAST_REPLAYED_TOKENS, compress_by_replay, replay_scores, unreplayed_tokens
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.sequence import Sequence
from kvfold.methods.eviction.base import ReplayPrompt


class _Stopped(Exception):
    """Unwinds a replay that is no longer wanted."""


class _Replay:
    """A replay that pauses between layers, as splitting its thousands of tokens would change the scores.

    It has a thread only to keep its stack. That thread and the engine's never run at the same time.
    """

    def __init__(self, work: Callable[[Callable[[float], None]], list[Tensor]]) -> None:
        """`work` calls its argument with the cost of what it has just computed, in prefill tokens."""
        self.scores: list[Tensor] | None = None
        self._error: Exception | None = None
        self._allowance, self._is_stopped = 0.0, False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, args=(work,), name="kvfold-replay", daemon=True)
        self._thread.start()

    @torch.inference_mode()
    def _run(self, work: Callable[[Callable[[float], None]], list[Tensor]]) -> None:
        try:
            self._wait()
            self.scores = work(self._spend)
        except _Stopped:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._paused.release()

    def _wait(self) -> None:
        self._resumed.acquire()
        if self._is_stopped:
            raise _Stopped

    def _spend(self, tokens: float) -> None:
        self._allowance -= tokens
        if self._allowance <= 0:
            self._paused.release()
            self._wait()

    def advance(self, tokens: int) -> None:
        """Run for about as long as a prefill of this many tokens, and for at least one layer."""
        self._allowance = tokens
        self._resumed.release()
        self._paused.acquire()
        if self._error:
            raise self._error

    def stop(self) -> None:
        """Abort the replay, and wait until it holds no pages."""
        self._is_stopped = True
        self._resumed.release()
        self._thread.join()


class ReplayQueue:
    """The running requests that have been prefilled up to where a replay cuts them. They replay one at a time."""

    def __init__(self, prompt: ReplayPrompt) -> None:
        self._prompt = prompt
        self.due: dict[Sequence, int] = {}
        """For each sequence, how many of its last tokens no replay has scored yet."""
        self._current: tuple[Sequence, _Replay] | None = None

    def add(self, sequence: Sequence) -> bool:
        """Queue the sequence. Returns False if it has too few new tokens since its last replay."""
        assert sequence.kv_cache is not None
        uncut = int(unreplayed_tokens(sequence.kv_cache)[0])
        if not sequence.hit or uncut >= LEAST_REPLAYED_TOKENS:
            self.due[sequence] = uncut
        return sequence in self.due

    def remove(self, sequence: Sequence) -> None:
        """Take the sequence off the queue, and abort its replay if that has begun."""
        if self._current and self._current[0] is sequence:
            self._current[1].stop()
            self._current = None
        self.due.pop(sequence, None)

    def advance(self, sequence: Sequence, kv_manager: KVCacheManager, tokens: int) -> bool:
        """Advance the replay of `sequence`, the first in the queue. Returns True once its cache has been cut."""
        scorer, text = (
            kv_manager.recipe.scorer,
            sequence.ids[sequence.cached_len - self.due[sequence] : sequence.cached_len],
        )
        assert scorer is not None
        assert sequence.kv_cache is not None
        ids, scores = torch.tensor([text], device=kv_manager.pools[0].device), None
        if not scorer.budget or scorer.budget < sequence.cached_len:
            if not self._current:
                self._current = sequence, self._begin(sequence, kv_manager, ids)
            self._current[1].advance(tokens)
            if (scores := self._current[1].scores) is None:
                return False
        self.remove(sequence)
        valid, replays = np.ones(ids.shape, bool), {0: scores} if scores else None
        compress_by_replay(kv_manager.model, sequence.kv_cache, ids, valid, kv_manager.limits, self._prompt, replays)
        return True

    def _begin(self, sequence: Sequence, kv_manager: KVCacheManager, ids: Tensor) -> _Replay:
        assert sequence.kv_cache is not None
        kv_cache, layers = sequence.kv_cache.fork(), len(sequence.kv_cache.places)

        def work(spend: Callable[[float], None]) -> list[Tensor]:
            return replay_scores(
                kv_manager.model, kv_cache, ids[0], self._prompt, lambda tokens: spend(tokens / layers)
            )

        return _Replay(work)
