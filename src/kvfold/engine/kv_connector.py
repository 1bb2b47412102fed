"""`KVConnector`: an engine's lookups, loads and writes in a store.

They run in threads, and delay no running request.
"""

import functools
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvfold.cache.blending.sources import LoadedPassage
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.store.background import Lane
from kvfold.cache.store.chains import Chain
from kvfold.cache.store.loading import Match, longest_match
from kvfold.cache.store.passages import StoredPassage, load_passage
from kvfold.cache.store.store import Store
from kvfold.cache.store.store_keys import StoreKeys
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.sequence import Sequence
from kvfold.engine.timing import Rate
from kvfold.models.identity.fingerprint import ModelIdentity
from kvfold.paging.indexing import Indices

FIND_SECONDS = 1.0, 5.0
"""A request waits for a lookup as long as its prefill would take, but within these bounds."""

_WRITE_SECONDS = 1.0  # a write that takes longer makes those behind it give up their pages when room is short
_WRITING_SHARE = 0.25  # of the pool: what the store may hold beside one write, since that cannot be taken back
_LOOKED_UP = 8  # at the head of the queue; what is found for later ones would be stale by their turn
_HINTED = 64
_MOST_QUEUED = 512  # writes
_LEAST_TIMED_TOKENS = 256  # a shorter load is mostly its fixed cost


@dataclass
class Lookup:
    """The store's progress in finding and loading one request's prefix."""

    chain: Chain
    match: Match | None = None
    loaded: PagedKVCache | None = None
    found_passages: list[StoredPassage] = field(default_factory=list)
    loaded_passages: list[LoadedPassage] = field(default_factory=list)
    tier: str = ""
    is_abandoned: bool = False
    is_queued: bool = False
    """Whether the load has had to wait for the store's other work."""
    deadline: float = math.inf
    """When the request stops waiting for the store."""
    is_idle: threading.Event = field(default_factory=threading.Event)
    """Set while the store has no work in progress for this lookup."""

    def abandon(self) -> None:
        self.is_abandoned, self.match, self.loaded = True, None, None
        self.found_passages, self.loaded_passages = [], []


@dataclass(frozen=True)
class _Write:
    store_keys: StoreKeys
    kv_cache: PagedKVCache
    ids: Indices


class KVConnector:
    def __init__(
        self,
        store: Store,
        kv_manager: KVCacheManager,
        identity: ModelIdentity | None,
        wake: Callable[[], None],
        *,
        capacity: int,
        waits_for_writes: bool,
    ) -> None:
        store.check_open()
        self._store, self._wake, self._capacity, self._waits_for_writes = (
            store.backend,
            wake,
            capacity,
            waits_for_writes,
        )
        self._finds, self._loads, self._writes = Lane(), Lane(), Lane()
        self.rate = Rate()
        """The seconds to load a token."""
        self.unconfirmed: list[_Write] = []
        """This step's writes. They go to the store only if the model turns out not to have changed."""
        self._queued: deque[_Write] = deque()
        self._bytes_in_store = 0
        self._finding_since = self._blocked_since = math.inf
        self.change_model(kv_manager, identity)

    def change_model(self, kv_manager: KVCacheManager, identity: ModelIdentity | None) -> None:
        """Use the keys of a changed model. The caller must abandon the waiting requests' lookups."""
        self._kv_manager, self._store_keys = kv_manager, StoreKeys(kv_manager.model, kv_manager.empty(), "", identity)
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
        """Tell the store which requests are waiting, and start lookups for the first few."""
        coming = [
            sequence
            for sequence in itertools.islice(waiting, _HINTED)
            if sequence.hit is None and sequence.may_fetch and sequence.may_reuse_prefix
        ]
        if coming != self._hinted:
            self._hinted, self._chains = (
                coming,
                {sequence: self._chains.get(sequence) or self._chain(sequence) for sequence in coming},
            )
            self._store.expect(list(self._chains.values()), self._store_keys.shape)
        for sequence in coming[:_LOOKED_UP]:
            self.lookup_of(sequence)

    def lookup_of(self, sequence: Sequence) -> Lookup:
        """Return the sequence's lookup, starting it if there is none."""
        if not sequence.lookup:
            sequence.lookup = Lookup(self._chains.get(sequence) or self._chain(sequence))
            self._begin(self._finds, self._find, sequence.lookup)
        return sequence.lookup

    def find_deadline(self, prefill_seconds: float) -> float:
        """Return when to give up a lookup.

        An earlier stuck one counts, so a slow tier delays only the first requests.
        """
        return min(time.monotonic(), self._finding_since) + min(max(prefill_seconds, FIND_SECONDS[0]), FIND_SECONDS[1])

    def _chain(self, sequence: Sequence) -> Chain:
        return self._store_keys.salted(sequence.salt).chain(sequence.prompt_array, sequence.prompt_len)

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
                self._store.wait_for_writes(lookup.chain, self._store_keys.shape)
            if self._kv_manager.recipe.blend:
                lookup.found_passages = self._store.find_passages(lookup.chain, 0, waits=self._waits_for_writes)
            lookup.match = longest_match(self._store.tiers, lookup.chain, self._store_keys.shape)
        finally:
            self._finding_since = math.inf

    def load(self, lookup: Lookup, least: int, passages: list[StoredPassage]) -> None:
        """Start loading these passages into the pool, and the matched prefix if it has at least `least` tokens."""
        self._begin(self._loads, functools.partial(self._load, least, passages), lookup)

    def _load(self, least: int, passages: list[StoredPassage], lookup: Lookup) -> None:
        match, lookup.match = lookup.match, None
        if match is None:  # it has just been abandoned
            return
        began = time.perf_counter()
        loaded, lookup.tier = self._store.load(lambda _, tokens: self._kv_manager.empty(tokens), match, least)
        if loaded and loaded.padding_mask.length >= _LEAST_TIMED_TOKENS:
            self.rate.add(time.perf_counter() - began, loaded.padding_mask.length)
        lookup.loaded = loaded
        # One at a time, since more threads would take cores from the running requests.
        for passage in itertools.takewhile(lambda _: not lookup.is_abandoned, passages):
            if excerpt := load_passage(self._store.tiers, lookup.chain, passage, self._kv_manager.empty()):
                lookup.loaded_passages = [*lookup.loaded_passages, excerpt]
        if lookup.is_abandoned:
            lookup.abandon()

    def count(self, sequence: Sequence, tier: str) -> None:
        """Count a lookup in the store's statistics, unless the pool's prefix cache has served it."""
        if tier != "pool" or not sequence.hit:
            self._store.count_lookup(sequence.prompt_len, sequence.hit or 0, tier)

    def put(self, salt: str, ids: Indices, kv_cache: PagedKVCache) -> None:
        self.unconfirmed.append(_Write(self._store_keys.salted(salt), kv_cache.fork(), ids))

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
        self._store.put_row(write.store_keys, write.kv_cache, write.ids, len(write.ids), "")

    def drop_late_writes(self) -> bool:
        """Drop the writes that wait behind a slow one, which frees their pages. Returns whether there were any."""
        if not self._queued or time.monotonic() < self._blocked_since + _WRITE_SECONDS:
            return False
        self._queued.clear()
        return True

    def flush(self) -> None:
        for lane in (self._finds, self._loads, self._writes):
            lane.wait()
        self._store.tiers.flush()
