"""The tier in Redis or Valkey. Its cap and its order of eviction are kept in the server, by one script.

A server counts what is on its way in or out against `maxmemory`. So room is made before any data is sent, and data
moves in pieces that are small beside that limit. An entry is put together under a temporary name, which expires if its
writer dies, and the script then renames it.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvfold.cache.store.index import Entry, Hints
from kvfold.cache.store.tier import Tier, TierError, TierFullError

PREFIX = "{kvfold-v1}:"
DEFAULT_CAP = 1 << 30

_SLOWEST_READ = 8 << 20  # bytes a second; a request waits for it
_SLOWEST_WRITE = 1 << 20  # bytes a second, in the background
_LARGEST_BATCH = 32 << 20
_PIECE_BYTES = 1 << 19  # half of the least that a server's limits on a request can be set to
_UPLOAD_SECONDS = 60  # after which a temporary name expires
_LIMIT_SECONDS = 60  # after which the server is asked for its maxmemory again
_CEILING_SECONDS = 600
_BOOKS = [PREFIX + name for name in ("sizes", "order", "numbers")]
_TOUCH, _REMOVE = "", "-"

# ARGV: the prefix of entries; a new cap or 0; the cap if the server has none; a lower cap for a server that hides its
# maxmemory, or -1; and the prefix of the uploads to take in, or "" to only make room for them. Then, for each key in
# the order of its text, the key and "" to mark it as used, "-" to remove it, or the size of its upload. A later key
# scores a little less, and so goes first. The reply is how many uploads fit, and 1 if maxmemory is the tighter limit.
_SCRIPT = """
local sizes, order, numbers = KEYS[1], KEYS[2], KEYS[3]
-- Past maxmemory a script may go on only if its first write is one that cannot take memory.
redis.call('DEL', ARGV[1] .. 'nothing')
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
local function bytes() return tonumber(redis.call('HGET', numbers, 'bytes') or 0) end
local function clears(size)
    while bytes() + size > cap do
        local victim = redis.call('ZRANGEBYSCORE', order, '-inf', string.format('%.0f', base), 'LIMIT', 0, 1)[1]
        if not victim then return false end
        remove(victim)
    end
    return true
end
local function room_in_memory()
    local info = redis.pcall('INFO', 'memory')
    local function field(name) return type(info) == 'string' and string.match(info, '\\n' .. name .. ':(%S+)') end
    local limit, used = tonumber(field('maxmemory') or nil), tonumber(field('used_memory') or nil)
    if not (limit and used) then return ARGV[4] == '-1' and cap or tonumber(ARGV[4]) end
    if limit == 0 then return cap end
    -- A fifth stays free for other clients, and the allocator rounds a size up by as much as a quarter.
    local spare = 0.8 * limit - used + tonumber(field('mem_not_counted_for_evict') or 0)
    local room = bytes() + math.min(spare, spare / 1.25)
    -- A server that evicts any key is meant to run full, so there we may always take a share.
    local evicts = string.find(field('maxmemory_policy') or '', 'allkeys')
    return evicts and math.max(room, limit / 8) or room
end
local function score(i) return string.format('%.0f', base + #ARGV - i) end
local upload, makes_room = ARGV[5], false
for i = 6, #ARGV, 2 do
    if ARGV[i + 1] == '-' then remove(ARGV[i]) else redis.call('ZADD', order, 'XX', score(i), ARGV[i]) end
    makes_room = makes_room or upload == '' and tonumber(ARGV[i + 1])
end
local room = makes_room and room_in_memory() or cap
local short_of_memory = room < cap and 1 or 0
cap = math.min(cap, room)
clears(0)
local fitted, coming, is_full = 0, 0, false
for i = 6, #ARGV, 2 do
    local key, size = ARGV[i], tonumber(ARGV[i + 1])
    if size and redis.call('HEXISTS', sizes, key) == 0 then
        -- Uploads are written from their end, so one that the server has evicted on the way is short.
        is_full = is_full or upload ~= '' and redis.call('STRLEN', upload .. key) ~= size
        is_full = is_full or coming + size > cap or not clears(coming + size)
        if upload == '' then
            coming = coming + size
        elseif not is_full then
            redis.call('RENAME', upload .. key, ARGV[1] .. key)
            redis.call('HSET', sizes, key, size)
            redis.call('ZADD', order, score(i), key)
            redis.call('HINCRBY', numbers, 'bytes', size)
            redis.call('HINCRBY', numbers, 'entries', 1)
            redis.call('PERSIST', ARGV[1] .. key)
        end
    end
    if size and upload ~= '' then redis.call('DEL', upload .. key) end
    if size and not is_full then fitted = fitted + 1 end
end
return {fitted, short_of_memory}
"""


def _ask_batch_bytes(client: Any) -> int:
    client.hget(_BOOKS[2], "cap")  # so that a cluster leads us to the right node
    (info,) = client.pipeline(transaction=False).info("memory").execute(raise_on_error=False)
    if not isinstance(info, dict) or "maxmemory" not in info:  # an ACL or a hosted service may hide it
        return _PIECE_BYTES
    return int(min(info["maxmemory"] // 32 or _LARGEST_BATCH, _LARGEST_BATCH))


def _upload(client: Any, prefix: str, entries: Sequence[Entry]) -> None:
    pipeline = client.pipeline(transaction=False)
    for entry in entries:
        name, data = prefix + entry.key.hex(), memoryview(entry.data)
        # The last piece goes first, so that the server allocates the whole string once and at its exact size.
        for offset in reversed(range(0, len(data), _PIECE_BYTES)):
            pipeline.setrange(name, offset, data[offset : offset + _PIECE_BYTES]).expire(name, _UPLOAD_SECONDS)
    pipeline.setrange(name, 0, b"")  # which changes nothing, but fails if the server is now past its maxmemory
    pipeline.execute()


def _batches(sizes: Sequence[int], most_bytes: int) -> Iterator[slice]:
    """Cut a list into runs of at most `most_bytes`. An item that is larger is a run by itself."""
    first = total = 0
    for place, size in enumerate(sizes):
        if place > first and total + size > most_bytes:
            yield slice(first, place)
            first, total = place, 0
        total += size
    if sizes:
        yield slice(first, len(sizes))


class RedisTier(Tier):
    name = "redis"

    def __init__(self, url: str, cap: int | None) -> None:
        """It connects on first use. If `cap` is None, the server keeps the cap that it has."""
        from kvfold.cache.store.redis_client import RedisClient  # which needs the redis extra

        self._server = RedisClient(url)
        self.where = self._server.where
        self._new_cap, self._default_cap = cap or 0, cap or DEFAULT_CAP
        self._batch, self._batch_until = 0, 0.0
        self._ceiling, self._ceiling_until = 0, 0.0

    def _batch_bytes(self) -> int:
        if time.monotonic() >= self._batch_until:
            self._batch, self._batch_until = self._server.call(_ask_batch_bytes), time.monotonic() + _LIMIT_SECONDS
        return self._batch

    def _sizes(self, keys: Sequence[bytes]) -> list[int]:
        names = [key.hex() for key in keys]
        sizes = self._server.call(lambda client: client.hmget(_BOOKS[0], names)) if keys else []
        return [int(size or 0) for size in sizes]

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        return {key for key, size in zip(keys, self._sizes(keys), strict=True) if size}

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        if not keys:
            return []
        names, sizes, step = [PREFIX + key.hex() for key in keys], self._sizes(keys), self._batch_bytes()

        def read(client: Any) -> list[bytes | None]:
            blobs: list[bytes | None] = []
            for batch in _batches(sizes, step):
                name, size = names[batch.start], sizes[batch.start]
                if size > step:
                    blobs.append(b"".join(client.getrange(name, at, at + step - 1) for at in range(0, size, step)))
                else:
                    blobs += client.mget(names[batch])
            return blobs

        return self._server.call(read, sum(sizes) / _SLOWEST_READ)

    def _run_script(self, actions: Mapping[bytes, str | int], upload: str = "") -> int:
        """Return how many of the uploads fit."""
        ceiling = self._ceiling if time.monotonic() < self._ceiling_until else -1
        arguments = [PREFIX, self._new_cap, self._default_cap, ceiling, upload]
        arguments += [part for key, action in actions.items() for part in (key.hex(), action)]
        fitted, is_short_of_memory = self._server.call(
            lambda client: client.register_script(_SCRIPT)(_BOOKS, arguments)
        )
        self._new_cap = 0  # or it would undo what another process sets later
        if not upload:
            self.limit = "the maxmemory" if is_short_of_memory else "the cap"
        return int(fitted)

    def add(self, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints) -> bool:
        used: dict[bytes, str | int] = dict.fromkeys([*chain, *(entry.key for entry in entries)], _TOUCH)
        if not entries:
            self._run_script(used)
            return True
        if hints:  # the server cannot know the queue, so its entries count as used just now
            self._run_script(dict.fromkeys(sorted(hints, key=hints.__getitem__), _TOUCH))
        entries = list({entry.key: entry for entry in entries}.values())
        for batch in _batches([entry.size for entry in entries], self._batch_bytes()):
            try:
                fits = self._add_batch(entries[batch], used)
            except TierFullError:
                # Another client took the room, or INFO is forbidden and this is the only way to learn the limit.
                self._ceiling, self._ceiling_until = self.used_bytes() * 3 // 4, time.monotonic() + _CEILING_SECONDS
                fits = self._add_batch(entries[batch], used)
            if not fits:
                return False
        return True

    def _add_batch(self, entries: Sequence[Entry], used: dict[bytes, str | int]) -> bool:
        admitted = entries[: self._run_script(used | {entry.key: entry.size for entry in entries})]
        if not admitted:
            return False
        sizes, upload = {entry.key: entry.size for entry in admitted}, f"{PREFIX}upload:{secrets.token_hex(8)}:"
        try:
            self._server.call(lambda client: _upload(client, upload, admitted), sum(sizes.values()) / _SLOWEST_WRITE)
            return self._run_script(used | sizes, upload) == len(entries)
        except TierError as error:
            if not error.is_refusal:
                raise
            with contextlib.suppress(TierError):
                self._server.call(lambda client: client.delete(*(upload + key.hex() for key in sizes)))
            if "maximum allowed size" not in str(error):
                raise
        # One entry is too long for the server. Those before it are still of use.
        if len(admitted) > 1:
            return all(self._add_batch([entry], used) for entry in entries)
        self.limit = "the proto-max-bulk-len"
        return False

    def remove(self, keys: Sequence[bytes]) -> None:
        self._run_script(dict.fromkeys(keys, _REMOVE))

    def used_bytes(self) -> int:
        return int(self._server.call(lambda client: client.hget(_BOOKS[2], "bytes")) or 0)

    def close(self) -> None:
        self._server.close()
