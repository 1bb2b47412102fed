"""What runs a server's requests: one engine in this process, or a cluster's replicas."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from prometheus_client import Metric
from transformers import PreTrainedTokenizerBase

from kvfold.engine.engine import Engine
from kvfold.server.generation import SequenceFactory
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import EngineStats


class Backend(Protocol):
    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def input_processor(self) -> SequenceFactory: ...

    @property
    def max_model_len(self) -> int:
        """The most tokens of a prompt and its output together."""

    @property
    def failure(self) -> BaseException | None:
        """The exception that has stopped the backend for good, if any."""

    @property
    def is_available(self) -> bool: ...

    @property
    def unfinished(self) -> int: ...

    def describe(self) -> str: ...

    async def accept(self, sequences: list[Any], *, is_streamed: bool) -> None:
        """Queue all of one request's sequences, which `input_processor` made, or raise. They start in `Waves`."""

    def stats(self) -> dict[str, EngineStats]:
        """Return each replica's statistics by its name. A single engine has the empty name."""

    def extra_metrics(self) -> Iterable[Metric]: ...

    def report_latencies(self, observe: Callable[[str, float], None]) -> None: ...

    def drain(self) -> None:
        """Tell the scheduler that no more requests will come, so that it does not wait to fill a batch."""

    def close(self) -> None:
        """Cancel the unfinished requests, and stop."""


class LocalBackend:
    is_available = True

    def __init__(self, engine: Engine) -> None:
        assert engine.tokenizer is not None
        self._engine, self.tokenizer, self.input_processor, self.max_model_len = (
            engine,
            engine.tokenizer,
            engine.input_processor,
            engine.kv_manager.max_model_len,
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

    def extra_metrics(self) -> Iterable[Metric]:
        return ()

    def report_latencies(self, observe: Callable[[str, float], None]) -> None:
        self._engine.loop.core.ledger.on_latency = observe

    def drain(self) -> None:
        self._engine.loop.core.policy.is_flushing = True

    def close(self) -> None:
        self._engine.close(0)
