"""A small index of the keys stays in memory, and each step fetches the tokens that it points to.

Retrieval by 1-bit keys is published as FIER (arXiv 2508.08256).
"""

import dataclasses
from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.methods.quant import Format, Kivi
from kvfold.paging.layout import MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat, Selection
from kvfold.utils.errors import RecipeError

_MOST_FETCHED = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Recall(Method):
    """Moves the tokens to the next tier, and forgets none."""

    name = "recall"
    axis = "placement"
    resident_bytes = 0

    top: int = 256
    """Tokens that each KV head fetches in a decode step."""
    bits: int = 1
    """Of the index, for each channel of a key."""
    sinks: int = 4
    recent: int = 32
    """The first and at least this many of the last tokens stay in memory, and are always read."""
    reuse: bool = False
    """Keeps the fetched tokens in memory, so that the next step reads only those that are new."""

    def check(self) -> None:
        self._require("top", 1 <= self.top <= _MOST_FETCHED, f"from 1 to {_MOST_FETCHED}")
        self._require("bits", self.bits in (1, 2), "1 or 2")
        for option in ("sinks", "recent"):
            self._require(option, 0 <= getattr(self, option) <= MAX_WINDOW_TOKENS, f"from 0 to {MAX_WINDOW_TOKENS}")

    def check_beside(self, stored_as: Format, scorer: Method | None, attention: Method | None) -> None:
        if attention:
            raise RecipeError(
                f"recall and {attention.name} both choose what a query reads. Use one, or {attention.name}+offload."
            )
        if self.reuse and isinstance(stored_as, Kivi):
            raise RecipeError("recall(reuse=true) keeps single tokens, and kivi stores keys in groups. Use q4 or q2.")

    @property
    def selection(self) -> Selection:
        return Selection("sketch", self.top, bits=self.bits, recent=self.recent, reuse=self.reuse)

    def adapt(self, layouts: Layouts, head: HeadShape) -> Layouts:
        def adapted(layout: Layout) -> Layout:
            if not layout.body.is_packed:
                body = PageFormat.plain(head.half_dtype, PAGE_TOKENS, layout.body.width)
                return Layout(body, head.half_dtype, self.sinks, self.recent, step=PAGE_TOKENS)
            return dataclasses.replace(layout, sinks=max(layout.sinks, self.sinks))

        return adapted(layouts[0]), adapted(layouts[1])
