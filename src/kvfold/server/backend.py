"""What answers a server's requests: one engine here, or replicas elsewhere."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from prometheus_client import Metric
from transformers import PreTrainedTokenizerBase

from kvfold.engine.engine import Engine
from kvfold.server.openai_request import SequenceFactory
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import EngineStats


class Backend(Protocol):
    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def input_processor(self) -> SequenceFactory: ...

    @property
    def longest(self) -> int:
        """Of a prompt with its reply."""

    @property
    def failure(self) -> BaseException | None:
        """What has ended it for good."""

    @property
    def is_available(self) -> bool: ...

    @property
    def unfinished(self) -> int: ...

    def describe(self) -> str: ...

    async def accept(self, sequences: list[Any], *, is_streamed: bool) -> None:
        """Those that its door has made. It takes all, or raises, and starts them in `Waves`."""

    def stats(self) -> dict[str, EngineStats]:
        """By replica. A lone engine has no name."""

    def own_metrics(self) -> Iterable[Metric]: ...

    def report_latencies(self, observe: Callable[[str, float], None]) -> None: ...

    def drain(self) -> None:
        """No more requests will come."""

    def close(self) -> None:
        """Cancels those that are left."""


class LocalBackend:
    is_available = True

    def __init__(self, engine: Engine) -> None:
        assert engine.tokenizer is not None
        self._engine, self.tokenizer, self.input_processor, self.longest = (
            engine,
            engine.tokenizer,
            engine.input_processor,
            engine.caches.longest,
        )

    @property
    def failure(self) -> BaseException | None:
        return self._engine.loop.failure

    @property
    def unfinished(self) -> int:
        stats = self._engine.stats()
        return stats.running + stats.waiting

    def describe(self) -> str:
        engine, stats = self._engine, self._engine.stats()
        return f"{engine.recipe} in {format_size(stats.kv_memory)}, policy {engine.policy}, kernel {stats.kernel}"

    async def accept(self, sequences: list[Any], *, is_streamed: bool) -> None:
        self._engine.loop.submit(sequences, self._engine.max_waiting, self._engine, in_waves=True)

    def stats(self) -> dict[str, EngineStats]:
        return {"": self._engine.stats()}

    def own_metrics(self) -> Iterable[Metric]:
        return ()

    def report_latencies(self, observe: Callable[[str, float], None]) -> None:
        self._engine.loop.runner.on_latency = observe

    def drain(self) -> None:
        self._engine.loop.runner.policy.is_flushing = True

    def close(self) -> None:
        self._engine.close(0)
