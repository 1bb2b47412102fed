"""The tier in Redis or Valkey. Its cap and its order of eviction are kept in the server, by one script."""

import threading
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from kvfold.errors import InputError
from kvfold.store.index import Entry, Hints
from kvfold.store.tier import Tier, TierError

PREFIX = "{kvfold-v1}:"
DEFAULT_CAP = 1 << 30
WAIT_SECONDS = 2.0

_SLOWEST_BYTES_A_SECOND = 8 << 20
_MOST_ENTRY_BYTES = 512 << 20  # Redis's own limit
_BOOKS = [PREFIX + name for name in ("sizes", "order", "numbers")]

# ARGV: the prefix of entries, a new cap or 0, the cap if the server has none; then for each key in the order of
# its text, the key and "" to mark it as used, "-" to remove it, or its data. A later key scores a little less,
# and so goes first.
_SCRIPT = """
local sizes, order, numbers = KEYS[1], KEYS[2], KEYS[3]
if ARGV[2] ~= '0' then redis.call('HSET', numbers, 'cap', ARGV[2]) end
local cap = tonumber(redis.call('HGET', numbers, 'cap') or ARGV[3])
local count = redis.call('HLEN', sizes)
if count ~= redis.call('ZCARD', order) or count ~= tonumber(redis.call('HGET', numbers, 'entries') or 0) then
    -- The server has evicted some of the books, so they are made again from what is left.
    for _, key in ipairs(redis.call('HKEYS', sizes)) do redis.call('ZADD', order, 'NX', 0, key) end
    local bytes = 0
    for _, key in ipairs(redis.call('ZRANGE', order, 0, -1)) do
        local size = redis.call('STRLEN', ARGV[1] .. key)
        redis.call('HSET', sizes, key, size)
        if size == 0 then redis.call('HDEL', sizes, key); redis.call('ZREM', order, key) end
        bytes = bytes + size
    end
    local clock = redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2] or 0
    redis.call('HSET', numbers, 'bytes', string.format('%.0f', bytes), 'entries', redis.call('HLEN', sizes))
    redis.call('HSET', numbers, 'clock', clock)
end
local base = redis.call('HINCRBY', numbers, 'clock', #ARGV) - #ARGV
local function remove(key)
    local size = redis.call('HGET', sizes, key)
    redis.call('DEL', ARGV[1] .. key)
    redis.call('HDEL', sizes, key)
    redis.call('ZREM', order, key)
    if size then redis.call('HINCRBY', numbers, 'bytes', '-' .. size) end
    if size then redis.call('HINCRBY', numbers, 'entries', -1) end
end
local function clears(size)
    while tonumber(redis.call('HGET', numbers, 'bytes') or 0) + size > cap do
        local victim = redis.call('ZRANGEBYSCORE', order, '-inf', string.format('%.0f', base), 'LIMIT', 0, 1)[1]
        if not victim then return false end
        remove(victim)
    end
    return true
end
local function score(i) return string.format('%.0f', base + #ARGV - i) end
for i = 4, #ARGV, 2 do
    if ARGV[i + 1] == '-' then remove(ARGV[i]) else redis.call('ZADD', order, 'XX', score(i), ARGV[i]) end
end
clears(0)
for i = 4, #ARGV, 2 do
    local key, size = ARGV[i], #ARGV[i + 1]
    if size > 1 and redis.call('HEXISTS', sizes, key) == 0 then
        if size > cap or not clears(size) then return 0 end
        redis.call('SET', ARGV[1] .. key, ARGV[i + 1])
        redis.call('HSET', sizes, key, size)
        redis.call('ZADD', order, score(i), key)
        redis.call('HINCRBY', numbers, 'bytes', size)
        redis.call('HINCRBY', numbers, 'entries', 1)
    end
end
return 1
"""

T = TypeVar("T")


class RedisTier(Tier):
    name = "redis"

    def __init__(self, url: str, cap: int | None) -> None:
        """It connects on first use. Without a cap, the server keeps the one that it has."""
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise InputError("A store in Redis needs redis-py. Install kvfold with its redis extra.") from None
        try:
            parts = urllib.parse.urlsplit(url)
            waits = {"socket_timeout": WAIT_SECONDS, "socket_connect_timeout": WAIT_SECONDS}
            self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **waits)
        except (ValueError, TypeError, AttributeError):
            raise InputError(
                "redis must be a URL such as redis://localhost:6379, or start with rediss:// or unix://."
            ) from None
        self.where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._script, self._new_cap = self._client.register_script(_SCRIPT), cap or 0
        self._own_cap = cap or DEFAULT_CAP

    def _bounded(self, call: Callable[[], T], size: int = 0) -> T:
        """In a thread of its own: the socket's limit is on each packet, and not on a trickle or a name's look-up."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(call())
            except Exception as error:  # redis-py passes on those of sockets, TLS and its parser too
                result.set_exception(error)

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # the interpreter is ending
            run()
        try:
            return result.result(WAIT_SECONDS + size / _SLOWEST_BYTES_A_SECOND)
        except Exception as error:
            raise TierError(str(error).rstrip(".") or "it does not answer in time") from None

    def _sizes(self, keys: Sequence[bytes]) -> list[int]:
        names = [key.hex() for key in keys]
        return self._bounded(lambda: [int(size or 0) for size in self._client.hmget(_BOOKS[0], names)]) if keys else []

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        return {key for key, size in zip(keys, self._sizes(keys), strict=True) if size}

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        names = [PREFIX + key.hex() for key in keys]
        return self._bounded(lambda: list(self._client.mget(names)), sum(self._sizes(keys))) if keys else []

    def _change(self, changes: dict[bytes, bytes]) -> bool:
        arguments = [
            PREFIX,
            self._new_cap,
            self._own_cap,
            *(part for key, data in changes.items() for part in (key.hex(), data)),
        ]
        done = self._bounded(lambda: self._script(_BOOKS, arguments), sum(map(len, changes.values())))
        self._new_cap = 0  # or it would undo what another process sets later
        return bool(done)

    def add(self, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints) -> bool:
        if any(entry.size > _MOST_ENTRY_BYTES for entry in entries):
            return False
        if entries and hints:  # the server cannot know the queue, so its entries count as used just now
            self._change(dict.fromkeys(sorted(hints, key=hints.__getitem__), b""))
        return self._change(dict.fromkeys(chain, b"") | {entry.key: entry.data for entry in entries})

    def remove(self, keys: Sequence[bytes]) -> None:
        self._change(dict.fromkeys(keys, b"-"))

    def used_bytes(self) -> int:
        return self._bounded(lambda: int(self._client.hget(_BOOKS[2], "bytes") or 0))

    def close(self) -> None:
        self._client.close()
