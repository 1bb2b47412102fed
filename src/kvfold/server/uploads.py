"""Reads request bodies, within deadlines and a cap on their total."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request

from kvfold.server.errors import CLIENT_LEFT, ApiError
from kvfold.utils.sizes import format_size

SILENCE_SECONDS = 10
UPLOAD_SECONDS = 60
MOST_TOTAL_BYTES = 128 << 20
SMALL_BYTES = 64 << 10
"""A body up to this size is never refused for the total. The limit on connections bounds these."""


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    deadline: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    is_dropped: bool = False


class Uploads:
    """When the total is reached the largest unfinished upload is dropped, so stalled ones cannot lock others out."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes, self._most_total = max_body_bytes, max(MOST_TOTAL_BYTES, 2 * max_body_bytes)
        self._unfinished: set[_Upload] = set()
        self._total = 0

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """Read and yield a request's body, which counts towards the total until the block ends and empties it."""
        self._check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload()
        try:
            await self._read(request, upload)
            yield upload.data
        finally:
            self._free(upload)

    async def _read(self, request: Request, upload: _Upload) -> None:
        now = asyncio.get_running_loop().time
        end = now() + UPLOAD_SECONDS
        self._unfinished.add(upload)
        try:
            async with upload.deadline:
                upload.deadline.reschedule(min(now() + SILENCE_SECONDS, end))
                async for part in request.stream():
                    if upload.is_dropped:
                        break
                    upload.deadline.reschedule(min(now() + SILENCE_SECONDS, end))
                    self._add(upload, part)
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "The client has left.") from None
        except TimeoutError:
            if not upload.is_dropped:
                message = f"The body must arrive within {UPLOAD_SECONDS} s, with no pause of {SILENCE_SECONDS} s."
                raise ApiError(408, message) from None
        finally:
            self._unfinished.discard(upload)
        if upload.is_dropped:
            message = f"The uploads under way have reached the limit of {format_size(self._most_total)}."
            raise ApiError(429, f"{message} Try again later.", code="server_busy")

    def _add(self, upload: _Upload, part: bytes) -> None:
        self._check_size(len(upload.data) + len(part))
        upload.data += part
        self._total += len(part)
        while self._total > self._most_total:
            largest = max(self._unfinished, key=lambda unfinished: len(unfinished.data))
            if len(largest.data) <= SMALL_BYTES:
                return
            largest.is_dropped = True
            self._free(largest)
            if not largest.deadline.expired():
                largest.deadline.reschedule(0)

    def _free(self, upload: _Upload) -> None:
        self._total -= len(upload.data)
        upload.data.clear()

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(413, f"The body exceeds the server's limit of {format_size(self._max_body_bytes)}.")
