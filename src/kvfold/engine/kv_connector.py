"""An engine's use of a store. All of it runs beside the steps, so that a slow tier holds up no running request."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.store.background import Lane
from kvfold.cache.store.chains import Chain
from kvfold.cache.store.loading import Match, match
from kvfold.cache.store.store import Store
from kvfold.cache.store.store_keys import StoreKeys
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.sequence import Sequence
from kvfold.engine.timing import Rate
from kvfold.models.identity.fingerprint import ModelIdentity
from kvfold.paging.indexing import Indices

FIND_SECONDS = 1.0, 5.0
"""A request waits for a lookup as long as its prefill would take, but within these bounds."""
LEAST_LOAD_SECONDS = 2.0
"""It waits for a load as long as the prefill that this saves, and at least this."""

_WRITE_SECONDS = 1.0  # a write that takes longer makes those behind it give up their pages when room is short
_WRITING_SHARE = 0.25  # of the pool: what the store may hold beside one write, since that cannot be taken back
_LOOKED_UP = 8  # at the head of the queue; what is found for later ones would be stale by their turn
_HINTED = 64
_MOST_QUEUED = 512  # writes
_LEAST_TIMED_TOKENS = 256  # a shorter load is mostly its fixed cost


@dataclass
class Lookup:
    chain: Chain
    found: Match | None = None
    loaded: PagedKVCache | None = None
    tier: str = ""
    is_abandoned: bool = False
    is_queued: bool = False
    """Whether its load has had to wait for the store's other work."""
    deadline: float = math.inf
    """When its request stops waiting for what the store is doing."""
    is_idle: threading.Event = field(default_factory=threading.Event)
    """Set while the store has nothing to do for it."""

    def abandon(self) -> None:
        self.is_abandoned, self.found, self.loaded = True, None, None


@dataclass(frozen=True)
class _Write:
    addresses: StoreKeys
    kv_cache: PagedKVCache
    ids: Indices


class KVConnector:
    def __init__(
        self,
        store: Store,
        caches: KVCacheManager,
        identity: ModelIdentity | None,
        wake: Callable[[], None],
        *,
        capacity: int,
        waits_for_writes: bool,
    ) -> None:
        store.check_open()
        self._store, self._wake, self._capacity, self._waits_for_writes = store.backend, wake, capacity, waits_for_writes
        self._finds, self._loads, self._writes = Lane(), Lane(), Lane()
        self.rate = Rate()
        """Of loading, for a token."""
        self.unconfirmed: list[_Write] = []
        """Those of this step. They are written only if the model turns out not to have changed."""
        self._queued: deque[_Write] = deque()
        self._bytes_in_store = 0
        self._finding_since = self._blocked_since = math.inf
        self.change_model(caches, identity)

    def change_model(self, caches: KVCacheManager, identity: ModelIdentity | None) -> None:
        """The waiting requests' lookups are the caller's to abandon."""
        self._caches, self._addresses = caches, StoreKeys(caches.model, caches.empty(), "", identity)
        self._hinted: list[Sequence] = []
        self._chains: dict[Sequence, Chain] = {}

    def is_tier_paused(self, name: str) -> bool:
        """Whether the store has stopped using this tier for a while, after a failure."""
        return any(level.is_paused and level.tier.name == name for level in self._store.tiers.levels)

    @property
    def is_busy(self) -> bool:
        """Whether the store may be holding pages of the pool."""
        return self._loads.is_busy or self._writes.is_busy or bool(self.unconfirmed) or self._store.tiers.is_busy

    def expect(self, waiting: Iterable[Sequence]) -> None:
        """Tells the store what is coming, and looks up what comes soon."""
        coming = [
            own
            for own in itertools.islice(waiting, _HINTED)
            if own.hit is None and own.may_fetch and not own.lacks_prompt_logprobs
        ]
        if coming != self._hinted:
            self._hinted, self._chains = coming, {own: self._chains.get(own) or self._chain(own) for own in coming}
            self._store.expect(list(self._chains.values()), self._addresses.shape)
        for sequence in coming[:_LOOKED_UP]:
            self.lookup_of(sequence)

    def lookup_of(self, sequence: Sequence) -> Lookup:
        """It is begun, unless it has been."""
        if not sequence.lookup:
            sequence.lookup = Lookup(self._chains.get(sequence) or self._chain(sequence))
            self._begin(self._finds, self._find, sequence.lookup)
        return sequence.lookup

    def find_deadline(self, prefill_seconds: float) -> float:
        """Time that an earlier lookup has been stuck for counts too, so a slow tier delays only the first requests."""
        return min(time.monotonic(), self._finding_since) + min(max(prefill_seconds, FIND_SECONDS[0]), FIND_SECONDS[1])

    def _chain(self, sequence: Sequence) -> Chain:
        return self._addresses.salted(sequence.salt).chain(sequence.prompt_array, sequence.prompt)

    def _begin(self, lane: Lane, work: Callable[[Lookup], None], lookup: Lookup) -> None:
        def run() -> None:
            try:
                if not lookup.is_abandoned:
                    work(lookup)
            finally:
                lookup.is_idle.set()
                self._wake()

        lookup.is_idle.clear()
        if not lane.submit(run):
            lookup.abandon()

    def _find(self, lookup: Lookup) -> None:
        self._finding_since = time.monotonic()
        try:
            if self._waits_for_writes:
                self._writes.wait()
                self._store.wait_for_writes(lookup.chain, self._addresses.shape)
            lookup.found = match(self._store.tiers, lookup.chain, self._addresses.shape)
        finally:
            self._finding_since = math.inf

    def load(self, lookup: Lookup) -> None:
        """Begins to bring what was found into the pool."""
        self._begin(self._loads, self._load, lookup)

    def _load(self, lookup: Lookup) -> None:
        found, lookup.found = lookup.found, None
        if found is None:  # it has just been abandoned
            return
        began = time.perf_counter()
        loaded, lookup.tier = self._store.load(lambda _, tokens: self._caches.empty(tokens), found, 1)
        if loaded and loaded.padding_mask.length >= _LEAST_TIMED_TOKENS:
            self.rate.add(time.perf_counter() - began, loaded.padding_mask.length)
        lookup.loaded = loaded
        if lookup.is_abandoned:
            lookup.loaded = None

    def count(self, sequence: Sequence, tier: str) -> None:
        """For the store's own statistics. What the pool has served was never asked of it."""
        if tier != "pool" or not sequence.hit:
            self._store.count_lookup(sequence.prompt, sequence.hit or 0, tier)

    def put(self, salt: str, ids: Indices, kv_cache: PagedKVCache) -> None:
        self.unconfirmed.append(_Write(self._addresses.salted(salt), kv_cache.fork(), ids))

    def confirm_writes(self) -> None:
        writes, self.unconfirmed = self.unconfirmed, []
        self._queued += writes[: max(_MOST_QUEUED - len(self._queued), 0)]
        for _ in writes:
            self._writes.submit(self._write_next)

    def _write_next(self) -> None:
        if not self._store.tiers.is_busy:
            self._bytes_in_store = 0
        if self._bytes_in_store > _WRITING_SHARE * self._capacity:
            self._blocked_since = time.monotonic()
            self._store.tiers.flush()
            self._blocked_since, self._bytes_in_store = math.inf, 0
        try:
            write = self._queued.popleft()
        except IndexError:  # it has been dropped
            return
        self._bytes_in_store += write.kv_cache.nbytes
        self._store.put_row(write.addresses, write.kv_cache, write.ids, len(write.ids), "")

    def drop_late_writes(self) -> bool:
        """Frees the pages of the writes that wait behind a slow one. Returns whether there were any."""
        if not self._queued or time.monotonic() < self._blocked_since + _WRITE_SECONDS:
            return False
        self._queued.clear()
        return True

    def flush(self) -> None:
        for lane in (self._finds, self._loads, self._writes):
            lane.wait()
        self._store.tiers.flush()
