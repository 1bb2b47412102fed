"""Not a format of its own: the cache takes the best one that fits, and steps down as it grows."""

from dataclasses import dataclass

from kvfold.methods.quant.base import Format
from kvfold.paging.layout import HeadShape, Layouts
from kvfold.utils.errors import RecipeError

_KEEPING_ALL = "exact", "f16", "q8", "q4"


@dataclass(frozen=True, kw_only=True)
class Auto(Format):
    name = "auto"

    disk: bool = True
    """Whether tokens may go to the next tier. Otherwise they are evicted once 4 bits no longer fit."""

    @property
    def _stages(self) -> tuple[str, ...]:
        """Saved caches name theirs, so none may be taken away."""
        if self.disk:
            return *_KEEPING_ALL, "recall(bits=2)", "recall", "offload+q8"
        return *_KEEPING_ALL, "keydiff(sinks=4, recent=64)+q4"

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        raise RecipeError("auto changes its format with the memory that is left, so it has no one size. Name a recipe.")
