"""The interface of a store's tier, and the tier in RAM."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvfold.cache.store.index import Entry, Hints, Index


class TierError(Exception):
    """A tier is out of order. It never reaches the user as an error."""

    is_passing = True
    """False if waiting will not help."""
    is_refusal = False
    """True if the tier said no at once, as a read-only one does, so that asking again costs nothing."""


class TierFullError(TierError):
    """A server has run out of memory."""


class Tier(ABC):
    """Entries under a cap in bytes. Any method may raise `TierError`, and none waits without bound."""

    name: str
    where: str
    """The tier's location for messages, without passwords."""
    limit = "the cap"
    """The limit that the last refused entries ran into, for messages."""

    @abstractmethod
    def present(self, keys: Sequence[bytes]) -> set[bytes]: ...

    @abstractmethod
    def get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    def add(self, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints) -> bool:
        """Mark the `chain` as used, and add the entries in order. Returns False if some did not fit beside it."""

    @abstractmethod
    def remove(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def used_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...


class RamTier(Tier):
    name = where = "ram"

    def __init__(self, cap: int) -> None:
        self.cap, self._index, self._lock = cap, Index(), threading.Lock()
        self._entries: dict[bytes, Entry] = {}
        self._evicted: list[Entry] = []

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        return {key for key in keys if key in self._entries}

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [entry.data if (entry := self._entries.get(key)) else None for key in keys]

    def add(self, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints) -> bool:
        with self._lock, self._index.transaction():
            admitted, victims = self._index.admit(self.cap, entries, chain, hints)
            self._evicted += map(self._entries.pop, victims)
            self._entries |= {entry.key: entry for entry in admitted}
            return all(entry.key in self._entries for entry in entries)

    def take_evicted(self) -> list[Entry]:
        with self._lock:
            evicted, self._evicted = self._evicted, []
        return evicted

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._index.remove(keys)
            for key in keys:
                self._entries.pop(key, None)

    def used_bytes(self) -> int:
        return self._index.number("bytes")

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self._index.close()
