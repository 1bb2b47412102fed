"""Keeps parsing, tokenising and long writes off the event loop, and bounds how many of them run at once."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from kvfold.server.uploads import SMALL_BYTES

T = TypeVar("T")

_REST_SECONDS = 0.01


class WorkerThreads:
    """Runs few threads, as more would only contend for the GIL, and parsing a body takes many times its size."""

    def __init__(self) -> None:
        self._large, self._small, self._writing = asyncio.Lock(), asyncio.Semaphore(2), asyncio.Lock()
        self._compiling = asyncio.Semaphore(2)

    async def prepare(self, work: Callable[[], T], body_bytes: int) -> T:
        """Run `work` in a thread. Large bodies take turns, and small ones do not wait behind them."""
        if body_bytes <= SMALL_BYTES:
            async with self._small:
                return await asyncio.to_thread(work)
        async with self._large:
            # Parsing holds the GIL, so the event loop gets to catch up between two bodies.
            await asyncio.sleep(_REST_SECONDS)
            return await asyncio.to_thread(work)

    async def compile(self, work: Callable[[], T]) -> T:
        """Run `work`, which compiles a grammar. A slow one delays no request that has none."""
        async with self._compiling:
            return await asyncio.to_thread(work)

    async def write(self, work: Callable[..., T], *arguments: Any) -> T:
        async with self._writing:
            return await asyncio.to_thread(work, *arguments)
