"""Decides how long a new request waits for the store, and reserves room in the pool for one load at a time."""

import math
import time
from collections.abc import Callable

from kvfold.engine.kv_connector import KVConnector, Lookup
from kvfold.engine.passages import passages_to_load
from kvfold.engine.prefix_cache import PrefixCache
from kvfold.engine.sequence import Sequence
from kvfold.engine.timing import Rate
from kvfold.paging.layout import PAGE_TOKENS

_LEAST_LOAD_SECONDS = 2.0
"""A request waits for a load as long as the prefill that it saves would take, and at least this long."""


class StoreWaits:
    """A wait that has a deadline sets the sequence's `is_fetching`. Without a connector, nothing waits."""

    def __init__(self, connector: KVConnector | None, prefill_rate: Rate) -> None:
        self._connector, self._prefill_rate = connector, prefill_rate
        self._loading: Lookup | None = None
        self.reserved_bytes = 0
        """The room for the load in progress."""

    def is_pending(self, seq: Sequence) -> bool:
        """Whether the store is at work for the sequence, within a deadline that has been set."""
        lookup = seq.lookup
        if not lookup or lookup.is_idle.is_set() or lookup.is_abandoned or lookup.deadline == math.inf:
            return False
        return _waits_until(seq, lookup.deadline)

    def should_wait(
        self,
        seq: Sequence,
        cached_tokens: int,
        *,
        blends_from: PrefixCache | None,
        most_bytes: Callable[[], int],
        has_room: Callable[[int], bool],
        is_pool_in_use: bool,
    ) -> bool:
        """Start the sequence's lookup, or else its load. Returns whether it should wait for that, or for room.

        Args:
            cached_tokens: How much of the prompt the pool's prefix cache has.
            blends_from: That prefix cache, if the sequence may blend passages.
            most_bytes: Returns the room that a load of the whole prompt needs.
            is_pool_in_use: Whether requests are running, which will free room when they end.
        """
        connector, least = self._connector, cached_tokens + (PAGE_TOKENS if cached_tokens else 1)
        if not connector or not seq.may_fetch or least >= seq.prompt_len:
            return False
        if (lookup := connector.lookup_of(seq)).is_abandoned:
            return False
        if not lookup.is_idle.is_set():
            if lookup.deadline == math.inf:
                lookup.deadline = connector.find_deadline(self._prefill_rate.of(seq.prompt_len - cached_tokens))
            return _waits_until(seq, lookup.deadline)
        if not (match := lookup.match):
            return False
        begin = match.tokens if match.tokens >= least else cached_tokens
        passages = [] if blends_from is None else passages_to_load(seq, begin, blends_from, lookup.found_passages)
        if not (saved_tokens := begin - cached_tokens + sum(map(len, passages))):
            return False
        patience = max(self._prefill_rate.of(saved_tokens), _LEAST_LOAD_SECONDS)
        if self._loading:
            return _waits_in_queue(seq, lookup, patience)
        if not has_room(size := most_bytes()):
            return is_pool_in_use or (connector.is_busy and _waits_in_queue(seq, lookup, patience))
        self._loading, self.reserved_bytes, lookup.deadline = lookup, size, time.monotonic() + patience
        connector.load(lookup, 1 if begin > cached_tokens else least, passages)
        return _waits_until(seq, lookup.deadline)

    def end_load_of(self, seq: Sequence) -> None:
        """Free the room that was reserved for the sequence's load, if it has the load in progress."""
        if self._loading is seq.lookup:
            self.give_up_load()

    def forget(self, seq: Sequence) -> None:
        """Abandon the sequence's lookup, and any load."""
        self.end_load_of(seq)
        if seq.lookup:
            seq.lookup.abandon()

    def give_up_load(self) -> bool:
        """Abandon the load in progress. Returns whether there was one."""
        loading, self._loading, self.reserved_bytes = self._loading, None, 0
        if loading:
            loading.abandon()
        return bool(loading)


def _waits_in_queue(seq: Sequence, lookup: Lookup, patience: float) -> bool:
    """Whether the request may still wait for the store to finish other requests' work before its load."""
    if not lookup.is_queued:
        lookup.is_queued, lookup.deadline = True, time.monotonic() + patience
    return _waits_until(seq, lookup.deadline)


def _waits_until(seq: Sequence, deadline: float) -> bool:
    seq.is_fetching = time.monotonic() < deadline
    return seq.is_fetching
