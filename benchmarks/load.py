"""The load generator, and its peer. A server returns the times at which a request's output tokens came."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

Stream = Callable[[list[int], int], list[float]]
"""Takes a prompt and the number of output tokens, and returns when each arrived."""

_PEER_PAGE_TOKENS = 16


@dataclass(frozen=True)
class Call:
    at: float
    """Seconds after the start."""
    prompt: list[int]
    output_tokens: int


@dataclass(frozen=True)
class Measured:
    seconds: float
    tokens: int
    first_token: np.ndarray
    between_tokens: np.ndarray
    latency: np.ndarray

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds


def drive(stream: Stream, calls: list[Call]) -> Measured:
    """Each call is made at its time, whatever has become of the earlier ones."""
    began = time.perf_counter()

    def make(call: Call) -> np.ndarray:
        time.sleep(max(began + call.at - time.perf_counter(), 0))
        return np.array(stream(call.prompt, call.output_tokens)) - began - call.at

    with ThreadPoolExecutor(len(calls)) as users:
        times = list(users.map(make, calls))
    return Measured(
        time.perf_counter() - began,
        sum(call.output_tokens for call in calls),
        np.array([arrivals[0] for arrivals in times]),
        np.concatenate([np.diff(arrivals) for arrivals in times]),
        np.array([arrivals[-1] for arrivals in times]),
    )


@contextlib.contextmanager
def transformers_manager(
    model: PreTrainedModel, cache_tokens: int, batch_tokens: int, eos_token_id: int = -1
) -> Iterator[Callable[[list[int], int], Iterator[tuple[float, Any]]]]:
    """Its continuous batching, called directly. Yields a function that yields a request's results, with their times."""
    settings = ContinuousBatchingConfig(
        page_size=_PEER_PAGE_TOKENS, num_blocks=cache_tokens // _PEER_PAGE_TOKENS, max_batch_tokens=batch_tokens
    )
    generation = GenerationConfig(do_sample=False, eos_token_id=eos_token_id)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=settings) as manager:
        inboxes: dict[str, queue.SimpleQueue[Any]] = {}
        is_over, numbers = threading.Event(), itertools.count()

        def deliver() -> None:
            while not is_over.is_set():
                if result := manager.get_result(timeout=0.5):
                    inboxes[result.request_id].put((time.perf_counter(), result))

        def generate(prompt: list[int], output_tokens: int) -> Iterator[tuple[float, Any]]:
            inboxes[name := str(next(numbers))] = inbox = queue.SimpleQueue()
            manager.add_request(prompt, name, max_new_tokens=output_tokens, streaming=True)
            while True:
                at, result = inbox.get()
                assert result.error is None, result.error
                yield at, result
                if result.is_finished():
                    return

        (courier := threading.Thread(target=deliver)).start()
        try:
            yield generate
        finally:
            is_over.set()
            courier.join()


@contextlib.contextmanager
def transformers_server(model: PreTrainedModel, cache_tokens: int, batch_tokens: int) -> Iterator[Stream]:
    """It pays nothing for HTTP or text."""

    def stream(prompt: list[int], output_tokens: int) -> list[float]:
        times, results = zip(*generate(prompt, output_tokens), strict=True)
        assert len(results[-1].generated_tokens) == output_tokens
        return list(times)

    with transformers_manager(model, cache_tokens, batch_tokens) as generate:
        yield stream
