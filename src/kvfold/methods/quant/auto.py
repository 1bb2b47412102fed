"""`auto`: the cache starts with the best recipe that fits, and downgrades as it grows."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.methods.quant.base import Format
from kvfold.paging.layout import HeadShape, Layouts
from kvfold.utils.errors import RecipeError

_IN_MEMORY = "exact", "f16", "q8", "q4"


@dataclass(frozen=True, kw_only=True)
class Auto(Format):
    name = "auto"

    disk: bool = True
    """Whether tokens may go to the next tier. Otherwise they are evicted once 4 bits no longer fit."""

    @property
    def levels(self) -> tuple[str, ...]:
        # A saved cache names its level, so none may be taken away.
        if self.disk:
            return *_IN_MEMORY, "recall(bits=2)", "recall", "offload+q8"
        return *_IN_MEMORY, "keydiff(sinks=4, recent=64)+q4"

    def conflict(self, other: Method) -> str:
        return "auto chooses all the parts itself"

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        raise RecipeError("auto changes its format with the memory that is left, so it has no one size. Name a recipe.")
