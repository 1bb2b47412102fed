"""Which columns of a batch's input are tokens, and which are padding."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from kvfold.paging.indexing import Indices, Mask, is_full

PADDING, LIVE, HIDDEN = range(3)
"""A hidden token was stored, and masked by a later pass. It still takes up a position."""


@dataclass(frozen=True)
class PaddingMask:
    """Marks each of the [rows, length] input columns that a cache has seen as PADDING, LIVE or HIDDEN."""

    rows: int
    length: int = 0
    marks: Indices | None = None
    """int8 [rows, n] for the first n columns. All later ones are live, so a batch without padding needs none."""

    @property
    def nbytes(self) -> int:
        return 0 if self.marks is None else self.marks.nbytes

    @cached_property
    def live_counts(self) -> Indices:
        """[rows]: how many tokens of each row are neither padding nor hidden."""
        if self.marks is None:
            return np.full(self.rows, self.length)
        counts: Indices = (self.marks == LIVE).sum(1) + self.length - self.marks.shape[1]
        return counts

    def all_marks(self) -> Indices:
        """Return the marks of all columns, as a new int8 [rows, length]."""
        marks = np.full((self.rows, self.length), LIVE, np.int8)
        if self.marks is not None:
            marks[:, : self.marks.shape[1]] = self.marks
        return marks

    @classmethod
    def of(cls, marks: Indices) -> Self:
        marked = np.flatnonzero((marks != LIVE).any(0))
        return cls(len(marks), marks.shape[1], marks[:, : marked[-1] + 1].copy() if len(marked) else None)

    def extended(self, valid: Mask) -> "PaddingMask":
        """Return the mask after a pass over `valid` [rows, tokens], which is false for padding."""
        if is_full(valid):
            return type(self)(self.rows, self.length + valid.shape[1], self.marks)
        return self.of(np.concatenate([self.all_marks(), valid.astype(np.int8)], axis=1))

    def select(self, rows: Indices) -> "PaddingMask":
        return type(self)(len(rows), self.length, None if self.marks is None else self.marks[rows])


@dataclass(frozen=True)
class RaggedPaddingMask(PaddingMask):
    """Rows of different lengths without padding, as in an engine's decode batch."""

    counts: Indices = field(kw_only=True)

    @classmethod
    def of_counts(cls, counts: Indices) -> PaddingMask:
        return (
            PaddingMask(1, int(counts[0])) if len(counts) == 1 else cls(len(counts), int(counts.max()), counts=counts)
        )

    @cached_property
    def live_counts(self) -> Indices:
        return self.counts

    def extended(self, valid: Mask) -> PaddingMask:
        return self.of_counts(self.counts + valid.sum(1))

    def select(self, rows: Indices) -> PaddingMask:
        return self.of_counts(self.counts[rows])
