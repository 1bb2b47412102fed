"""Keeps finished responses in memory, for `previous_response_id`."""

import json
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from kvfold.server.errors import ApiError
from kvfold.utils.sizes import format_size

MOST_RESPONSES = 4096
MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class StoredResponse:
    body: dict[str, Any]
    messages: list[dict[str, Any]]
    """The whole conversation up to its end, so that it needs no earlier response."""
    nbytes: int


class ResponseStore:
    """The least recently used go first. A response is found only with the salt that it was made with."""

    def __init__(self) -> None:
        # As JSON, so that the bytes which are counted are those which are held.
        self._entries: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def put(self, body: dict[str, Any], messages: list[dict[str, Any]], salt: str | None) -> None:
        key, data = (salt or "", body["id"]), json.dumps([body, messages]).encode()
        with self._lock:
            self._entries[key] = data
            self._bytes += _size(key, data)
            while self._bytes > MOST_BYTES or len(self._entries) > MOST_RESPONSES:
                self._bytes -= _size(*self._entries.popitem(last=False))

    def get(self, response_id: str, salt: str | None) -> StoredResponse:
        with self._lock:
            data = self._entries[key := self._known_key(response_id, salt)]
            self._entries.move_to_end(key)
        body, messages = json.loads(data)
        return StoredResponse(body, messages, len(data))

    def delete(self, response_id: str, salt: str | None) -> None:
        with self._lock:
            self._bytes -= _size(key := self._known_key(response_id, salt), self._entries.pop(key))

    def _known_key(self, response_id: str, salt: str | None) -> tuple[str, str]:
        if (key := (salt or "", response_id)) not in self._entries:
            message = (
                f"There is no response {response_id!r:.80} with this cache_salt. The server keeps the last "
                f"{MOST_RESPONSES:,}, within {format_size(MOST_BYTES)}, until it stops. Send the whole conversation."
            )
            raise ApiError(404, message, param="previous_response_id", code="previous_response_not_found")
        return key


def _size(key: tuple[str, str], data: bytes) -> int:
    return len(key[0]) + len(data)
