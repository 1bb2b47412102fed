"""Limits on HTTP connections. uvicorn has no deadline for a client that stops sending headers, or stops reading."""

import asyncio
import json
import resource
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvfold.server.errors import ApiError
from kvfold.utils.sizes import format_size

HEADER_SECONDS = 20
UNREAD_SECONDS = 60
KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none is closed just as it is used
MOST_CONNECTIONS = 2048
MOST_HEADER_BYTES = 32 << 10

_MOST_PIPELINED_BYTES = 256 << 10
_FREE_CHUNKS, _BYTES_A_CHUNK = 1024, 256


def most_connections() -> int:
    """Return the limit on connections, which leaves half of the file descriptors for the store and for swap files."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_CONNECTIONS if descriptors == resource.RLIM_INFINITY else min(MOST_CONNECTIONS, descriptors // 2)


class _Parser(h11.Connection):
    """Refuses a body that comes in very many tiny chunks, since each takes the event loop's time."""

    problem = "The request is not valid HTTP."
    _chunks_left = float(_FREE_CHUNKS)

    def next_event(self) -> Any:
        try:
            event = super().next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                self.problem = f"The headers exceed the limit of {format_size(MOST_HEADER_BYTES)}."
            raise
        if isinstance(event, h11.Request):
            self._chunks_left = _FREE_CHUNKS
        elif isinstance(event, h11.Data):
            self._chunks_left += len(event.data) / _BYTES_A_CHUNK - event.chunk_start
            if self._chunks_left < 0:
                self.problem = f"A body of over {_FREE_CHUNKS:,} chunks must average {_BYTES_A_CHUNK} bytes a chunk."
                raise h11.RemoteProtocolError(self.problem)
        return event


class Connection(H11Protocol):
    """Closes a connection whose client keeps it waiting: at a deadline, or earlier to make room for a new one."""

    conn: _Parser

    def __init__(self, *arguments: Any, waiting: dict["Connection", None], **options: Any) -> None:
        """`waiting` holds the server's connections that wait for their clients, the longest wait first."""
        super().__init__(*arguments, **options)
        self.conn, self._waiting = _Parser(h11.SERVER, MOST_HEADER_BYTES), waiting
        self._phase = ""
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._enter("headers", HEADER_SECONDS)
        if len(self.connections) > most_connections():
            next(iter(self._waiting)).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._enter("")

    def data_received(self, data: bytes) -> None:
        # h11 applies its limit only to headers that are still incomplete.
        cut = MOST_HEADER_BYTES + 1 if self.conn.their_state is h11.IDLE else len(data)
        for part in filter(None, (data[:cut], data[cut:])):
            if not self.transport.is_closing():
                super().data_received(part)
        if self.conn.their_state is h11.DONE and len(self.conn.trailing_data[0]) > _MOST_PIPELINED_BYTES:
            self.abort()
        else:
            self._update(has_received=True)

    def on_response_complete(self) -> None:
        self._enter("")
        super().on_response_complete()
        self._update()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update()

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps(ApiError(400, self.conn.problem).body)
            head = f"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
            self.transport.write(f"{head}connection: close\r\n\r\n{body}".encode())
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _update(self, *, has_received: bool = False) -> None:
        theirs = self.conn.their_state
        if self.flow.write_paused or self.transport.is_closing():
            self._enter("unread", UNREAD_SECONDS)
        elif theirs is h11.SEND_BODY:
            # The app has deadlines for a body that it reads. The rest of one that it has refused is discarded here.
            is_refused = self.cycle.response_complete
            self._enter("refused" if is_refused else "body", HEADER_SECONDS if is_refused else None)
        elif theirs is not h11.IDLE:
            self._enter("")
        elif has_received and self.conn.trailing_data[0]:
            self._enter("headers", HEADER_SECONDS)
        else:
            self._enter("idle", KEEP_ALIVE_SECONDS)

    def _enter(self, phase: str, seconds: float | None = None) -> None:
        """`phase` names what the connection waits for from its client, and is empty while the server is at work."""
        if phase == self._phase:
            return
        if self._timer:
            self._timer.cancel()
        self._phase, self._timer = phase, None if seconds is None else self.loop.call_later(seconds, self.abort)
        self._waiting.pop(self, None)
        if phase:
            self._waiting[self] = None

    def abort(self) -> None:
        self._enter("")
        self.connections.discard(self)
        self.transport.abort()
