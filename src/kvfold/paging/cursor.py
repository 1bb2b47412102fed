"""The fast path of a decode step: most steps only add one row to a page that each head already has to itself."""

from dataclasses import dataclass

from kvfold.paging.indexing import Indices
from kvfold.paging.layout import PageFormat
from kvfold.paging.spans import PageSpans


@dataclass
class AppendCursor:
    """Where each head's next token goes. While it lasts, a step allocates, copies and packs nothing."""

    page: PageFormat
    pages: Indices
    rows: Indices
    steps_left: int
    tables: PageSpans
    """For attention. They are kept up to date."""
    span_growth: Indices
    """What one more token adds to the tables' spans."""

    def advance(self) -> None:
        self.rows += 1
        self.tables.spans[...] += self.span_growth
        self.steps_left -= 1
