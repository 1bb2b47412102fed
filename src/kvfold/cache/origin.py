"""How a cache's tokens came about, as far as that decides whether they may be stored under their ids."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kvfold.pages.indexing import Indices
from kvfold.pages.transfer import MAX_LENGTH


@dataclass(frozen=True)
class Origin:
    plain: Indices
    """For each row, how many of its first tokens are a function of the ids up to them. That ends where tokens are
    hidden, where positions are the caller's own, and where beams begin."""
    model_state: object = None
    """What `fingerprint.state_of` said before the first pass."""
    is_shifted: bool = False
    has_beams: bool = False
    opened_ids: Indices | None = None
    """The tokens that a store put here."""

    @classmethod
    def of_rows(cls, rows: int) -> Self:
        return cls(np.full(rows, MAX_LENGTH))

    def select(self, rows: Indices) -> Self:
        return replace(self, plain=self.plain[rows])

    def plain_up_to(self, counts: Indices | int) -> Self:
        return replace(self, plain=np.minimum(self.plain, counts))

    def cropped(self, counts: Indices) -> Self:
        """Rows that now have `counts` tokens."""
        opened = None if self.opened_ids is None else self.opened_ids[: counts.min()]
        return replace(self, opened_ids=opened)

    def restored(self, plain: Indices, is_shifted: bool) -> Self:
        return replace(self, plain=plain.clip(0, MAX_LENGTH), is_shifted=is_shifted)
