"""The columns of a stream's page table, and what changes their number."""

import numpy as np

from kvfold.paging.indexing import Indices
from kvfold.paging.pool import NO_PAGE

RESIDUAL_PAGE, FRAME_PAGE, BODY = range(3)


def widened(table: Indices, columns: Indices) -> Indices:
    missing = int(columns.max(initial=0)) + 1 - table.shape[1]
    return np.pad(table, ((0, 0), (0, missing)), constant_values=NO_PAGE) if missing > 0 else table


def trimmed(table: Indices) -> Indices:
    used = np.flatnonzero((table[:, BODY:] >= 0).any(0))
    return np.ascontiguousarray(table[:, : BODY + int(used.max(initial=-1)) + 1])


def slid_by(table: Indices, heads: Indices, pages: Indices) -> tuple[Indices, Indices]:
    """The table without the first `pages[i]` body pages of head `heads[i]`, and the entries that it lost."""
    if not pages.any():
        return table, table[:0, 0]
    body = table[heads, BODY:]
    columns = np.arange(body.shape[1])
    sources = columns + pages[:, None]
    slid = table.copy()
    moved = np.take_along_axis(body, np.minimum(sources, body.shape[1] - 1), axis=1)
    slid[heads, BODY:] = np.where(sources < body.shape[1], moved, NO_PAGE)
    return slid, body[columns < pages[:, None]]
