"""Finds where the end of a text has occurred before."""

from collections.abc import Sequence

import numpy as np

_BOUNDARY = -1  # stands before each text, and equals no token
_MOST_UNSORTED = 2048  # the last tokens are scanned, since sorting after each would cost more
_MOST_PLACES = 2048  # of one pair of tokens; the latest count
_FEW_PLACES = 16


class SuffixIndex:
    """Token ids, and their places in the order of the two tokens before each. It takes about 20 bytes a token."""

    def __init__(self) -> None:
        self._tokens, self._end = np.full(64, _BOUNDARY, np.int32), 1
        self._sort()

    def __len__(self) -> int:
        return self._end - 1

    def extend(self, token_ids: Sequence[int]) -> None:
        if (end := self._end + len(token_ids)) > len(self._tokens):
            self._tokens = np.resize(self._tokens, end + end // 2)
        self._tokens[self._end : end], self._end = token_ids, end
        if end - self._sorted_end > _MOST_UNSORTED:
            self._sort()

    def end_text(self) -> None:
        """Keep matches from running on into the next text."""
        self.extend([_BOUNDARY])

    def keep_last(self, count: int) -> None:
        self._tokens = self._tokens[max(self._end - count - 1, 0) : self._end].copy()
        self._tokens[0], self._end = _BOUNDARY, len(self._tokens)
        self._sort()

    def _sort(self) -> None:
        tokens = self._tokens[: self._end].astype(np.int64)
        pairs = tokens[:-2] << 32 | tokens[1:-1]
        order = pairs.argsort(kind="stable")
        self._pairs, self._places, self._sorted_end = pairs[order], (order + 2).astype(np.int32), max(self._end, 2)

    def longest_match(self, suffix: Sequence[int]) -> tuple[int, list[int]]:
        """Return how many last tokens of `suffix` occur at most, and what follows them each time, the latest first.

        Without a match of two tokens that has a follower, the result is `(0, [])`.
        """
        if len(suffix) < 2 or self._end < 4:
            return 0, []
        tokens, first, second = self._tokens, suffix[-2], suffix[-1]
        low, high = self._pairs.searchsorted([pair := first << 32 | second, pair + 1])
        unsorted = np.flatnonzero(tokens[self._sorted_end - 1 : self._end - 1] == second) + self._sorted_end
        places = np.concatenate(
            [self._places[max(low, high - _MOST_PLACES) : high], unsorted[tokens[unsorted - 2] == first]]
        )
        if not len(places := places[tokens[places] != _BOUNDARY]):
            return 0, []
        length = 2
        while len(places) > _FEW_PLACES and length < len(suffix):
            if not len(longer := places[tokens[places - length - 1] == suffix[-length - 1]]):
                return length, tokens[places[::-1]].tolist()
            places, length = longer, length + 1
        earlier = tokens[np.maximum(places[:, None] - np.arange(1, len(suffix) + 1), 0)]
        lengths = np.logical_and.accumulate(earlier == np.array(suffix[::-1]), axis=1).sum(1)
        return int(lengths.max()), tokens[places[lengths == lengths.max()][::-1]].tolist()
