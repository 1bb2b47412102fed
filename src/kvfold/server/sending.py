"""Sends a reply, whole or as events, and cancels its sequences if the client leaves."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvfold.engine.sampling_params import OptionError
from kvfold.server.apis.base import Reply
from kvfold.server.budget import RequestMemory, RequestMemoryBudget
from kvfold.server.errors import ApiError
from kvfold.server.workers import WorkerThreads

KEEP_ALIVE_SECONDS = 5.0
"""The longest silence of a stream. Clients and proxies would give up on a long prefill."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_RECOUNT_SECONDS = 0.5
_PIECE_CHARACTERS = 64 << 10
# Up to these, writing takes a few milliseconds, and is done on the event loop in one piece.
_INLINE_ENTRIES, _INLINE_BYTES = 2000, 4 << 20


class GenerationResponse(Response):
    """A large response is written in pieces, as fast as the client reads them."""

    def __init__(self, reply: Reply, usage: RequestMemory, budget: RequestMemoryBudget, workers: WorkerThreads) -> None:
        """`usage` must have been admitted to the `budget`. It is released when the response ends."""
        super().__init__()
        self._reply, self._choices = reply, reply.generation.choices
        self._usage, self._budget, self._workers = usage, budget, workers
        self._changed, self._has_failed, self._sent_at = asyncio.Event(), False, time.monotonic()
        self._overrun: Exception | None = None
        """The error for which the sequences were cancelled, if their outputs have outgrown a limit."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, changed = asyncio.get_running_loop(), self._changed

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(changed.set)

        for choice in self._choices:
            if self._reply.is_streamed:
                choice.request.on_delta = notify
            choice.request.on_end = notify
        changed.set()
        is_streamed = self._reply.is_streamed
        answering = asyncio.create_task(self._stream(send) if is_streamed else self._whole(scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            while not (answering.done() or leaving.done()):
                await asyncio.wait([answering, leaving], timeout=_RECOUNT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                self._recount()
                if is_streamed and self._is_silent:
                    changed.set()
            if answering.done():
                answering.result()
        finally:
            for task in (answering, leaving):
                task.cancel()
            self._cancel()
            self._budget.release(self._usage)

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS

    def _cancel(self) -> None:
        for choice in self._choices:
            choice.request.cancel()

    def _recount(self) -> None:
        """Charge the new output to the budget, and cancel at a limit. Outputs grow even if nobody reads them."""
        try:
            self._budget.update(self._usage)
        except (ApiError, OptionError) as error:
            if not all(choice.request.done for choice in self._choices):
                self._overrun = error.with_traceback(None)
                self._cancel()

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _refusal(self, error: Exception) -> ApiError:
        return ApiError.of(self._overrun or error)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        try:
            while None in [choice.output() for choice in self._choices]:
                await self._wait()
            self._recount()
            if self._usage.entries <= _INLINE_ENTRIES and self._usage.nbytes <= _INLINE_BYTES:
                response = JSONResponse(self._reply.whole())
        except Exception as error:
            response = self._refusal(error).response(scope["path"])
        if response:
            await response(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
            await self._send(send, self._reply.whole_in_pieces(), is_large=True)
            await send({"type": "http.response.body", "body": b""})

    async def _stream(self, send: Send) -> None:
        written = 0
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not self._has_failed and not all(choice.has_ended for choice in self._choices):
            await self._wait()
            if self._reply.generation.has_logprobs:
                self._recount()
            is_large = self._usage.entries - written > _INLINE_ENTRIES
            # Until every choice has begun, some prompt's log-probabilities are still to be written.
            if is_large and all(choice.request.done or choice.request.deltas for choice in self._choices):
                written = self._usage.entries
            await self._send(send, self._events(), is_large=is_large)
            if self._is_silent:
                await self._send(send, iter([self._reply.keep_alive()]), is_large=False)
        await send({"type": "http.response.body", "body": b""})

    def _events(self) -> Iterator[str]:
        try:
            yield from self._reply.events()
        except Exception as error:
            self._has_failed = True
            yield self._reply.failure(self._refusal(error))

    async def _send(self, send: Send, texts: Iterator[str], *, is_large: bool) -> None:
        while data := await self._workers.write(_gather, texts) if is_large else _gather(texts):
            await send({"type": "http.response.body", "body": data, "more_body": True})
            self._sent_at = time.monotonic()
            if len(data) >= _PIECE_CHARACTERS:
                await asyncio.sleep(0)  # `send` lets others run only when the client is behind


def _gather(texts: Iterator[str]) -> bytes:
    """Return the next piece of a body, or no bytes at its end."""
    gathered, length = [], 0
    for text in texts:
        gathered.append(text)
        if (length := length + len(text)) >= _PIECE_CHARACTERS:
            break
    return "".join(gathered).encode()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
