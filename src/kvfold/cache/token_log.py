"""The tokens that a cache has seen, as the token keys of `models/hooks.py`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kvfold.models.hooks import ID_BITS
from kvfold.paging.indexing import Indices, Mask

UNKNOWN = -1
"""A token of a file that was saved without its ids."""

_MAX_RECENT = 256


def are_ids(keys: Indices) -> Mask:
    """Whether each key is a plain id, and not an embedding, an unknown token or an id with a token type."""
    return np.asarray(keys >> ID_BITS == 0)


@dataclass(frozen=True)
class TokenLog:
    """A column for each input position, padding included. It is in two parts so that a decode step copies little.

    It may run past the cache's length after a crop or a failed pass, so readers say how many columns they want.
    """

    earlier: Indices
    recent: Indices

    @classmethod
    def of(cls, keys: Indices) -> Self:
        return cls(keys, keys[:, :0])

    def first(self, count: int) -> Indices:
        missing = max(count - self.earlier.shape[1] - self.recent.shape[1], 0)
        return np.hstack([self.earlier, self.recent, np.full((len(self.earlier), missing), UNKNOWN)])[:, :count]

    def extended(self, seen: int, keys: Indices) -> "TokenLog":
        kept = seen - self.earlier.shape[1]
        if 0 <= kept <= self.recent.shape[1] and kept < _MAX_RECENT:
            return TokenLog(self.earlier, np.concatenate([self.recent[:, :kept], keys], axis=1))
        return TokenLog.of(np.hstack([self.first(seen), keys]))

    def select(self, rows: Indices) -> "TokenLog":
        return TokenLog(self.earlier[rows], self.recent[rows])
