"""Chooses the survivors from their scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvfold.paging.indexing import Indices

Scores = NDArray[np.float32]


def choose(scores: Sequence[Scores], positions: Sequence[Indices], *, reserved: int, total: int) -> list[Indices]:
    """For each head, the rising indices of the tokens that stay. Ties go to the newer token.

    A head keeps its tokens that score infinity, and its best up to `reserved`. The best of all heads' other tokens
    fill what is left of `total`.
    """
    kept = [own == np.inf for own in scores]
    for stays, own in zip(kept, scores, strict=True):
        stays[np.argsort(own, kind="stable")[max(len(own) - reserved, 0) :]] = True
    every = np.concatenate(kept)
    free = total - int(every.sum())
    if free > 0:
        others = np.flatnonzero(~every)
        order = np.lexsort((np.concatenate(positions)[others], np.concatenate(scores)[others]))
        every[others[order[-free:]]] = True
    return [np.flatnonzero(stays) for stays in np.split(every, np.cumsum([len(own) for own in scores])[:-1])]
