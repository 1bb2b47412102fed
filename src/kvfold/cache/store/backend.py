"""A store's lookups, loads and writes for single sequences. `Store` and an engine's `KVConnector` both use them."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

from kvfold.cache.blending.matching import find_passages
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.store.blocks import Blocks
from kvfold.cache.store.chains import Chain, Ids
from kvfold.cache.store.hierarchy import Hierarchy
from kvfold.cache.store.loading import Loader, Match, longest_match
from kvfold.cache.store.passages import StoredPassage, StoreIndex, anchor_keys
from kvfold.cache.store.row_entries import RowEntries
from kvfold.cache.store.store_keys import StoreKeys

_WAIT_FOR_WRITE_SECONDS = 10.0


class _Write(NamedTuple):
    chain: Chain
    keys: frozenset[bytes]
    done: threading.Event


class StoreBackend:
    """Works on `PagedKVCache`s of one row, and checks no arguments. Threads may share it."""

    def __init__(self, tiers: Hierarchy) -> None:
        self.tiers = tiers
        self._writes: list[_Write] = []
        self._loads: list[threading.Thread] = []
        self._lock, self._queue_number = threading.Lock(), 0

    def load(
        self,
        make_empty: Callable[[int, int], PagedKVCache],
        match: Match,
        least: int,
        *,
        by_layer: bool = False,
    ) -> tuple[PagedKVCache | None, str]:
        """Return a cache of at least `least` tokens or None, and the name of the furthest tier that was read.

        `make_empty(rows, tokens)` makes the cache to fill.
        """
        loader, kv_cache = Loader(self.tiers, match, functools.partial(make_empty, 1)), None
        if match.tokens >= least:
            kv_cache = loader.load_by_layer() if by_layer else loader.load()
        if loader.thread:
            with self._lock:
                self._loads = [*filter(threading.Thread.is_alive, self._loads), loader.thread]
        if kv_cache and kv_cache.padding_mask.length == len(match.chain.ids):
            kv_cache.crop(1)
        is_enough = kv_cache and kv_cache.padding_mask.length >= least
        return kv_cache if is_enough else None, self.tiers.levels[loader.deepest_level].tier.name

    def count_lookup(self, asked_tokens: int, hit_tokens: int, tier: str) -> None:
        self.tiers.count(
            lookups=1, asked_tokens=asked_tokens, hit_tokens=hit_tokens, **{f"{tier}_hits": int(hit_tokens > 0)}
        )

    def match(self, store_keys: StoreKeys, ids: Ids, length: int, dropped: str) -> Match:
        """Return the longest stored prefix of `ids`, which begin a text of `length` tokens."""
        chain = store_keys.chain(ids, length, dropped)
        self.wait_for_writes(chain, store_keys.shape)
        return longest_match(self.tiers, chain, store_keys.shape)

    def wait_for_writes(self, chain: Chain, blocks: Blocks) -> None:
        """Wait, for a bounded time, for the queued writes of texts that begin like this one."""
        for written, _, done in list(self._writes):
            common = min(len(written.ids), len(chain.ids), blocks.step)
            if written.root == chain.root and (written.ids[:common] == chain.ids[:common]).all():
                done.wait(_WAIT_FOR_WRITE_SECONDS)

    def find_passages(self, chain: Chain, begin: int, *, waits: bool = True) -> list[StoredPassage]:
        """Return the stored passages of a prompt past `begin`. With `waits`, it waits for queued writes of any."""
        queued = [write for write in list(self._writes) if waits and not write.done.is_set()]
        anchors = anchor_keys(chain.root, chain.ids) if queued else []
        for write in queued:
            if not write.keys.isdisjoint(anchors):
                write.done.wait(_WAIT_FOR_WRITE_SECONDS)
        return find_passages(chain.ids, StoreIndex(self.tiers, chain), begin)

    def put_row(self, store_keys: StoreKeys, kv_cache: PagedKVCache, ids: Ids, length: int, dropped: str) -> None:
        """Queue the writes of a cache that holds `length` tokens, beginning with `ids`. It takes over the cache."""
        entries = RowEntries(store_keys, kv_cache, ids, length, dropped)
        if store_keys.is_named and entries.end_keys:  # so that it is written again, with the name
            self.tiers.forget(entries.end_keys)
        if entries.keys and (done := self.tiers.write(entries.keys, entries.make, kv_cache.nbytes)):
            with self._lock:
                self._writes = [write for write in self._writes if not write.done.is_set()]
                self._writes.append(_Write(entries.chain, frozenset(entries.keys), done))

    def expect(self, chains: list[Chain], blocks: Blocks) -> None:
        """Replace the queue of coming texts. Their entries move to the nearest tier, and are evicted last."""
        self._queue_number += 1
        self.tiers.hints = {key: place for place, chain in reversed(list(enumerate(chains))) for key in chain.blocks}
        self.tiers.in_background(functools.partial(self._prefetch, chains, blocks, self._queue_number))

    def _prefetch(self, chains: list[Chain], blocks: Blocks, queue_number: int) -> None:
        tiers, wanted = self.tiers, []
        for place, chain in enumerate(chains):
            if queue_number != self._queue_number:
                return
            match = longest_match(tiers, chain, blocks)
            ends = [chain.end(tokens) for tokens in match.ends[:1]]
            tiers.hints = dict.fromkeys(ends, place) | dict(tiers.hints)
            wanted.append(chain.blocks[: match.blocks] + ends)
        for keys in itertools.takewhile(lambda _: queue_number == self._queue_number, wanted):
            if not tiers.fetch_to_top(keys, blocks.at_once):
                return

    def flush(self) -> None:
        """Wait for all background loads and writes."""
        for thread in self._loads:
            thread.join()
        self.tiers.flush()
