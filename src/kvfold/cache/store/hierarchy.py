"""The tiers together: look-ups, checked reads, promotion, demotion and background writes. No torch here."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from kvfold.cache.store.background import CircuitBreaker, Lane, warn
from kvfold.cache.store.disk import DiskTier
from kvfold.cache.store.index import Entry, Hints
from kvfold.cache.store.remote import RedisTier
from kvfold.cache.store.tier import RamTier, Tier, TierError
from kvfold.utils.archive import Archive
from kvfold.utils.errors import DamagedError, InputError

_PATIENCE_SECONDS = 2.0

Maker = Callable[[Sequence[int]], Iterator[list[Entry]]]
"""Yields the entries at these places of a chain, in batches."""


@dataclass(frozen=True)
class StoredEntry:
    """An entry that has been read, and the index of the tier that it came from."""

    archive: Archive
    entry: Entry
    level: int


def checked(archive: Archive, key: bytes) -> Archive:
    archive.require(archive.about.get("key") == key.hex(), "it is another entry")
    return archive


def _leading(keys: Sequence[bytes], listed_keys: Container[bytes]) -> int:
    return next((place for place, key in enumerate(keys) if key not in listed_keys), len(keys))


def _optional_write(level: CircuitBreaker, call: Callable[[], object]) -> Callable[[], object]:
    return functools.partial(level.attempt, "write", call, None, proves=False, is_optional=True)


class Hierarchy:
    """A put goes to every tier. So an entry that leaves RAM has to be written down only where it is missing."""

    def __init__(self, tiers: list[Tier]) -> None:
        self.levels = [CircuitBreaker(tier) for tier in tiers]
        self.hints: Hints = {}
        self.counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._damaged: set[tuple[int, bytes]] = set()
        self._too_small: set[int] = set()
        # A slow server must not hold up the others' writes.
        local, remote = Lane(), Lane()
        self._lanes = [remote if isinstance(tier, RedisTier) else local for tier in tiers]

    def count(self, **counts: int) -> None:
        with self._counting:
            self.counts.update(counts)
        for lane, level in zip(self._lanes, self.levels, strict=True):
            if isinstance(disk := level.tier, DiskTier):
                lane.submit(_optional_write(level, functools.partial(disk.count, Counter(counts))))

    def _present_in(self, level: int, keys: Sequence[bytes]) -> set[bytes]:
        listed_keys: set[bytes] = self.levels[level].attempt(
            "read", lambda: self.levels[level].tier.present(keys), set()
        )
        return {key for key in listed_keys if (level, key) not in self._damaged} if self._damaged else listed_keys

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        listed_keys: set[bytes] = set()
        for level in range(len(self.levels)):
            if wanted := [key for key in keys if key not in listed_keys]:
                listed_keys |= self._present_in(level, wanted)
        return listed_keys

    def leading(self, keys: Sequence[bytes]) -> int:
        """Return how many of the keys, from the first on, some tier lists."""
        return _leading(keys, self.present(keys))

    def read(self, keys: Sequence[bytes]) -> list[StoredEntry]:
        """Return verified entries, each from the nearest tier that has it intact, up to the first that none has."""
        by_key: dict[bytes, StoredEntry] = {}
        for level, breaker in enumerate(self.levels):
            wanted = [key for key in keys if key not in by_key]
            listed = self._present_in(level, wanted) if wanted else set()
            wanted = [key for key in wanted if key in listed]
            blobs: list[bytes | None] = breaker.attempt(
                "read", functools.partial(breaker.tier.get, wanted), [], proves=False
            )
            for key, data in zip(wanted, blobs, strict=False):
                try:
                    archive = checked(Archive.of_bytes("An entry", data or b""), key)
                    archive.verify(is_in_memory=True)
                    entry = Entry(
                        key, archive.size, archive.field("tokens", int), archive.field("label", str), data or b""
                    )
                    by_key[key] = StoredEntry(archive, entry, level)
                except InputError:
                    # RAM has evicted it since, which is no damage.
                    if data or not isinstance(breaker.tier, RamTier):
                        self.discard(level, key)
        return [by_key[key] for key in keys[: _leading(keys, by_key)]]

    def open(self, keys: Sequence[bytes]) -> list[StoredEntry]:
        """Return all these entries, or raise DamagedError. Those on disk have only their headers checked so far."""
        by_key: dict[bytes, StoredEntry] = {}
        for level, breaker in enumerate(self.levels):
            wanted = [key for key in keys if key not in by_key]
            listed = self._present_in(level, wanted)
            if not isinstance(breaker.tier, DiskTier):
                available = [key for key in wanted if key in listed]
                for first in range(0, len(available), 32):
                    by_key |= {stored.entry.key: stored for stored in self.read(available[first : first + 32])}
                continue
            for key in listed:
                try:
                    archive = checked(breaker.tier.open(key), key)
                    by_key[key] = StoredEntry(archive, Entry(key, archive.size, 0), level)
                except (InputError, OSError):
                    self.discard(level, key)
        if len(by_key) < len(keys):
            raise DamagedError("An entry of the store is damaged or gone.")
        return [by_key[key] for key in keys]

    def discard(self, level: int, key: bytes) -> None:
        """Count a damaged or vanished entry, and have it removed so that it can be written again."""
        self.count(damaged=1)
        self._remove(level, [key])

    def forget(self, keys: Sequence[bytes]) -> None:
        for level in range(len(self.levels)):
            self._remove(level, keys)

    def _remove(self, level: int, keys: Sequence[bytes]) -> None:
        breaker, marks = self.levels[level], {(level, key) for key in keys}
        self._damaged |= marks

        def remove() -> None:
            breaker.attempt("write", lambda: breaker.tier.remove(keys), None, proves=False)
            self._damaged -= marks

        if not self._lanes[level].submit(remove):
            self._damaged -= marks

    def _add(self, level: int, entries: Sequence[Entry], chain: Sequence[bytes]) -> bool | None:
        """Add entries to one tier. Returns whether they fitted, or None if the tier is out of order."""
        breaker = self.levels[level]
        fitted = breaker.attempt(
            "write", lambda: breaker.tier.add(entries, chain, self.hints), None, proves=bool(entries)
        )
        if isinstance(breaker.tier, RamTier) and (evicted := breaker.tier.take_evicted()) and len(self.levels) > 1:
            self._lanes[1].submit(functools.partial(self._demote, evicted), sum(entry.size for entry in evicted))
        return fitted

    def _demote(self, entries: list[Entry]) -> None:
        held = self._present_in(1, [entry.key for entry in entries])
        if missing := sorted((entry for entry in entries if entry.key not in held), key=lambda entry: entry.tokens):
            self._add(1, missing, [])

    def promote(self, stored_entries: Sequence[StoredEntry], chain: Sequence[bytes]) -> None:
        """Copy entries to the tiers above the one that they were read from."""
        for level, breaker in enumerate(self.levels):
            if entries := [stored.entry for stored in stored_entries if stored.level > level]:
                job = functools.partial(self._add, level, entries, list(chain))
                if isinstance(breaker.tier, RamTier):
                    job()
                else:
                    self._lanes[level].submit(job, sum(entry.size for entry in entries))

    def fetch_to_top(self, chain: Sequence[bytes], at_once: int) -> bool:
        """Copy a chain to the nearest tier. Returns False once that is full of what earlier jobs in the queue need."""
        held = self._present_in(0, chain)
        missing, rank = [key for key in chain if key not in held], self.hints.get(chain[-1], 0) if chain else 0
        earlier = [key for key, place in self.hints.items() if place < rank]
        for first in range(0, len(missing), at_once):
            entries = [stored.entry for stored in self.read(missing[first : first + at_once])]
            if not self._add(0, entries, [*earlier, *chain]):
                return False
        return True

    def touch(self, chain: Sequence[bytes]) -> None:
        for lane, level in zip(self._lanes, self.levels, strict=True):
            lane.submit(_optional_write(level, functools.partial(level.tier.add, [], chain, self.hints)))

    def write(self, chain: Sequence[bytes], make: Maker, size: int) -> threading.Event | None:
        """Queue writes of the entries that each tier lacks. Returns an event for the nearest tiers' write."""
        events = []
        for lane in dict.fromkeys(self._lanes):
            levels = [level for level, level_lane in enumerate(self._lanes) if level_lane is lane]
            job = functools.partial(self._write, levels, chain, make)
            events.append(
                self.levels[levels[-1]].attempt(
                    "write", functools.partial(self._queue, lane, job, size), None, proves=False
                )
            )
            if events[-1] is None and len(levels) > 1:  # RAM still works
                events[-1] = lane.submit(functools.partial(self._write, levels[:1], chain, make), size)
        return events[0]

    def _queue(self, lane: Lane, job: Callable[[], None], size: int) -> threading.Event:
        if done := lane.submit(job, size, _PATIENCE_SECONDS):
            return done
        raise TierError("it cannot keep up")

    def _write(self, levels: list[int], chain: Sequence[bytes], make: Maker) -> None:
        held = {level: self._present_in(level, chain) for level in levels}
        held = {level: held_keys for level, held_keys in held.items() if self._add(level, [], chain) is not None}
        for entries in make(
            [place for place, key in enumerate(chain) if any(key not in held_keys for held_keys in held.values())]
        ):
            for level, held_keys in list(held.items()):
                fitted = self._add(level, [entry for entry in entries if entry.key not in held_keys], chain)
                if not fitted:
                    del held[level]
                if fitted is False and level == len(self.levels) - 1 and level not in self._too_small:
                    self._too_small.add(level)
                    tier = self.levels[level].tier
                    warn(
                        f"A text does not fit under {tier.limit} of the store at {tier.where}, "
                        "and is stored in part or not at all."
                    )
            if not held:
                return

    def in_background(self, job: Callable[[], None]) -> None:
        self._lanes[-1].submit(job)

    @property
    def is_busy(self) -> bool:
        return any(lane.is_busy for lane in self._lanes)

    def flush(self) -> None:
        # Twice, as one lane's job may give the other one.
        for lane in [*dict.fromkeys(self._lanes)] * 2:
            lane.wait()

    def close(self) -> None:
        self.flush()
        for level in self.levels:
            level.tier.close()
