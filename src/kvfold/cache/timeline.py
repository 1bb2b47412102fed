"""Which columns of a batch's input are tokens, and which are padding."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kvfold.pages.indexing import Indices, Mask

PADDING, LIVE, HIDDEN = range(3)
"""A hidden token was stored, and masked by a later pass. It still takes up a position."""


@dataclass(frozen=True)
class Timeline:
    rows: int
    length: int = 0
    marks: Indices | None = None
    """int8 [rows, n] for the first n columns. All later ones are live, so a batch without padding needs none."""

    @property
    def nbytes(self) -> int:
        return 0 if self.marks is None else self.marks.nbytes

    @property
    def live_counts(self) -> Indices:
        if self.marks is None:
            return np.full(self.rows, self.length)
        counts: Indices = (self.marks == LIVE).sum(1) + self.length - self.marks.shape[1]
        return counts

    def all_marks(self) -> Indices:
        marks = np.full((self.rows, self.length), LIVE, np.int8)
        if self.marks is not None:
            marks[:, : self.marks.shape[1]] = self.marks
        return marks

    @classmethod
    def of(cls, marks: Indices) -> Self:
        marked = np.flatnonzero((marks != LIVE).any(0))
        return cls(len(marks), marks.shape[1], marks[:, : marked[-1] + 1].copy() if len(marked) else None)

    def extended(self, valid: Mask) -> Self:
        if valid.all():
            return type(self)(self.rows, self.length + valid.shape[1], self.marks)
        return self.of(np.concatenate([self.all_marks(), valid.astype(np.int8)], axis=1))

    def select(self, rows: Indices) -> Self:
        return type(self)(len(rows), self.length, None if self.marks is None else self.marks[rows])
