"""A tier's list of entries and their order of eviction. It is in SQLite, so that processes can share it."""

import sqlite3
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

Hints = Mapping[bytes, int]
"""For an entry that a queued job needs, the place in the queue of the first such job."""

_KEYS_A_QUERY = 500
_BUSY_SECONDS = 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    key BLOB PRIMARY KEY, size INTEGER, tokens INTEGER, label TEXT, used INTEGER, used_at REAL, ready INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_use ON entries (used, tokens DESC);
CREATE INDEX IF NOT EXISTS unready ON entries (ready) WHERE ready = 0;
CREATE TABLE IF NOT EXISTS numbers (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    INSERT INTO numbers VALUES ('bytes', new.size), ('entries', 1)
    ON CONFLICT DO UPDATE SET value = value + excluded.value;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
    UPDATE numbers SET value = value - CASE name WHEN 'bytes' THEN old.size ELSE 1 END
    WHERE name IN ('bytes', 'entries');
END;
"""


@dataclass(frozen=True)
class Entry:
    key: bytes
    size: int
    tokens: int
    """The length of the text up to the entry's end."""
    label: str = ""
    data: bytes = field(default=b"", repr=False)


class Index:
    """Evicts the least recently used entry first, and among those used together, the one deepest in its text.

    A text's entries are always used together, so none outlasts those before it. Hinted entries go last, starting from
    the end of the queue.
    """

    def __init__(self, path: str = ":memory:") -> None:
        self._lock = threading.RLock()
        self._database = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        self._database.text_factory = lambda data: data.decode(errors="replace")
        try:
            # A killed process loses nothing without syncing. After a power cut, the index is rebuilt.
            self._database.executescript(
                "PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; PRAGMA temp_store = MEMORY;"
            )
        except BaseException:
            self._database.close()
            raise
        if path == ":memory:":
            self.create_tables()

    def has_tables(self) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = 'removed'"))

    def create_tables(self) -> None:
        """Create the tables unless they exist. Opening a file writes nothing, so that a read-only one can be used."""
        with self._lock, self._database:
            if not self.has_tables():
                self._database.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def _for_keys(self, statement: str, keys: Sequence[bytes], *values: object) -> list[Any]:
        rows = []
        for first in range(0, len(keys), _KEYS_A_QUERY):
            chunk = keys[first : first + _KEYS_A_QUERY]
            rows += self.query(f"{statement} key IN ({','.join('?' * len(chunk))})", *values, *chunk)
        return rows

    def number(self, name: str) -> int:
        return int(sum(value for (value,) in self.query("SELECT value FROM numbers WHERE name = ?", name)))

    def set_number(self, name: str, value: int) -> None:
        self.query("INSERT OR REPLACE INTO numbers VALUES (?, ?)", name, value)

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        return {key for (key,) in self._for_keys("SELECT key FROM entries WHERE ready AND", keys)}

    def touch(self, keys: Sequence[bytes]) -> int:
        """Mark these entries as the most recently used, and return that logical time."""
        moment = int(self.query("SELECT COALESCE(MAX(used), 0) + 1 FROM entries")[0][0])
        self._for_keys("UPDATE entries SET used = ?, used_at = ? WHERE", keys, moment, time.time())
        return moment

    def insert(self, entries: Iterable[Entry], moment: int, *, ready: bool = True) -> None:
        rows = [(entry.key, entry.size, entry.tokens, entry.label, moment, time.time(), ready) for entry in entries]
        with self._lock:
            self._database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def mark_ready(self, keys: Sequence[bytes]) -> None:
        self._for_keys("UPDATE entries SET ready = 1 WHERE", keys)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._for_keys("DELETE FROM entries WHERE", keys)

    def make_room(self, cap: int, sizes: Sequence[int], moment: int, hints: Hints) -> tuple[int, list[bytes]]:
        """Return how many new entries, from the first on, fit under `cap`, and the keys to evict for them.

        Entries that were used at `moment` stay, since the new ones could not be reached without them.
        """
        free, victims = cap - self.number("bytes"), []
        with self._lock, closing(self._in_order_of_leaving(moment, hints)) as leaving:

            def clears(size: int) -> bool:
                nonlocal free
                while free < size and (victim := next(leaving, None)):
                    victims.append(victim[0])
                    free += victim[1]
                return free >= size

            clears(0)  # the cap may have been lowered
            for admitted, size in enumerate(sizes):
                needed = len(victims)
                if size > cap or not clears(size):
                    return admitted, victims[:needed]
                free -= size
        return len(sizes), victims

    def _in_order_of_leaving(self, moment: int, hints: Hints) -> Generator[tuple[bytes, int], None, None]:
        hinted = []
        rows = self._database.execute(
            "SELECT key, size, tokens FROM entries WHERE used < ? ORDER BY used, tokens DESC", [moment]
        )
        try:
            for key, size, tokens in rows:
                if key in hints:
                    hinted.append((hints[key], tokens, key, size))
                else:
                    yield key, size
        finally:
            rows.close()
        for *_, key, size in sorted(hinted, reverse=True):
            yield key, size

    def admit(
        self, cap: int, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints, *, ready: bool = True
    ) -> tuple[list[Entry], list[bytes]]:
        """List the new entries that fit, within the caller's transaction. Returns them, and the evicted keys.

        `chain` is the keys that are used with them.
        """
        keys = [entry.key for entry in entries]
        moment, known = self.touch([*chain, *keys]), self.present(keys)
        new = list({entry.key: entry for entry in entries if entry.key not in known}.values())
        count, victims = self.make_room(cap, [entry.size for entry in new], moment, hints)
        self.remove(victims)
        self.insert(new[:count], moment, ready=ready)
        return new[:count], victims
