"""Holds the caches of the running requests."""

from collections.abc import Collection, Iterator

import numpy as np

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.sequence import Sequence


class RunningBatch:
    """The decoding sequences are the `rows` of one cache, `kv_cache`, so that a step plans, attends and stores once.

    Any other sequence has its cache in `Sequence.kv_cache`. Joining and leaving copy page tables, but no page.
    """

    def __init__(self) -> None:
        self.rows: list[Sequence] = []
        self.kv_cache: PagedKVCache | None = None
        self._unbatched: dict[Sequence, None] = {}

    def __iter__(self) -> Iterator[PagedKVCache]:
        return filter(None, (self.kv_cache, *(sequence.kv_cache for sequence in self._unbatched)))

    def __len__(self) -> int:
        return len(self.rows) + len(self._unbatched)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._unbatched or sequence in self.rows

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.rows, *self._unbatched]

    @property
    def prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self._unbatched if sequence.prefill_left]

    def add(self, sequence: Sequence, kv_cache: PagedKVCache) -> None:
        sequence.kv_cache, self._unbatched[sequence] = kv_cache, None

    def arrange(self, decoding: list[Sequence]) -> None:
        """Make exactly these sequences the `rows`, in some order."""
        if decoding == self.rows:
            return
        wanted = set(decoding)
        self.detach([sequence for sequence in self.rows if sequence not in wanted])
        if joining := [sequence for sequence in decoding if sequence.kv_cache]:
            first, *rest = filter(None, (self.kv_cache, *(sequence.kv_cache for sequence in joining)))
            self.kv_cache, self.rows = first.join(rest) if rest else first, self.rows + joining
            for sequence in joining:
                sequence.kv_cache = None
                del self._unbatched[sequence]

    def detach(self, sequences: Collection[Sequence]) -> None:
        """Give each of these sequences a separate cache.

        If a failure has broken the batch, all rows leave with none.
        """
        leaving = [row for row, sequence in enumerate(self.rows) if sequence in sequences]
        if not leaving or not self.kv_cache:
            return
        if not self.kv_cache.is_intact or len(self.rows) == 1:
            for sequence in self.rows:
                sequence.kv_cache, self._unbatched[sequence] = self.kv_cache if self.kv_cache.is_intact else None, None
            self.kv_cache, self.rows = None, []
            return
        for row in leaving:
            self.add(self.rows[row], self.kv_cache.select(np.array([row])))
        staying = np.delete(np.arange(len(self.rows)), leaving)
        self.kv_cache, self.rows = (
            self.kv_cache.select(staying) if len(staying) else None,
            [self.rows[i] for i in staying],
        )

    def replace(self, sequence: Sequence, kv_cache: PagedKVCache) -> None:
        """Keep the cache that a forward pass has committed for `sequence`, or for the decode batch that it is in."""
        if sequence.kv_cache:
            sequence.kv_cache = kv_cache
        else:
            self.kv_cache = kv_cache

    def take(self, sequence: Sequence) -> PagedKVCache | None:
        """Remove the sequence. Returns its cache if that is intact."""
        self.detach([sequence])
        kv_cache, sequence.kv_cache = sequence.kv_cache, None
        self._unbatched.pop(sequence, None)
        return kv_cache if kv_cache and kv_cache.is_intact else None
