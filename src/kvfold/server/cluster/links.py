"""The gateway's view of each replica: whether it is up, and its latest status."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

from ray.serve.handle import DeploymentHandle

from kvfold.engine.policies.costs import Costs
from kvfold.server.cluster import wire
from kvfold.server.router import Traits
from kvfold.utils.stats import EngineStats

_log = logging.getLogger("kvfold")
_SILENT_SECONDS = 30  # a replica that sends no status for this long counts as down
_RETRY_SECONDS = 0.5


class Link:
    """Follows one replica's status stream. Only the gateway's event loop may change it."""

    def __init__(self, name: str, handle: DeploymentHandle[Any], local_store_bytes: int) -> None:
        self.name, self.handle, self._local_store_bytes = name, handle.options(stream=True), local_store_bytes
        self.about: dict[str, Any] = {}
        self.stats: EngineStats | None = None
        self.traits: Traits | None = None
        """None while the replica is down."""
        self.token_bytes, self.has_lost_redis = 1.0, False
        self.error: Exception | None = None
        """The error that kept the replica from starting."""
        self.calls: set[asyncio.Task[None]] = set()
        """The tasks to cancel when the replica goes down, since Serve would hold some until it is back."""
        self.on_latency: Callable[[str, float], None] = lambda name, seconds: None

    async def watch(self, on_change: Callable[[], None]) -> None:
        while True:
            response: Any = self.handle.watch.remote()
            try:
                with contextlib.suppress(Exception):  # any end of the stream means that the replica is down
                    await self._follow(response, on_change)
            finally:
                response.cancel()
            if self.traits:
                _log.warning("%s is down", self.name)
            self.stats = self.traits = None
            on_change()
            for call in self.calls:
                call.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, response: Any, on_change: Callable[[], None]) -> None:
        kind, content = await anext(response)
        if kind == "error":
            if str(error := wire.error_of(content)) != str(self.error) and self.about:
                _log.warning("%s cannot start: %s", self.name, error)
            self.error = error
            return
        if self.about:
            _log.info("%s is back", self.name)
        self.about, self.error = content, None
        while True:
            _, status = await asyncio.wait_for(anext(response), _SILENT_SECONDS)
            self._take(status)
            on_change()

    def _take(self, status: dict[str, Any]) -> None:
        self.stats, seconds = EngineStats(**status["stats"]), status["seconds"]
        self.token_bytes, self.has_lost_redis = status["token_bytes"], status["has_lost_redis"]
        costs = Costs(((1, seconds["step"]),), prefill_s=seconds["prefill"], decode_s=seconds["decode"])
        pool, stored = (int(size / self.token_bytes) for size in (self.stats.kv_memory, self._local_store_bytes))
        self.traits = Traits(costs, status["fetch_s"], max(pool, 1), stored, status["chunk_tokens"], is_learning=True)
        for latency in status["latencies"]:
            self.on_latency(*latency)
