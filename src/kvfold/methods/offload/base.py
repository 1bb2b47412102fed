"""The role of a placement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from kvfold.methods.base import Method

if TYPE_CHECKING:
    from kvfold.methods.context import ModelContext
    from kvfold.models.inputs import Projection


@dataclass(frozen=True, kw_only=True)
class Placement(Method):
    """Moves the pages that exceed `resident_bytes` to the next memory tier, from which attention reads them."""

    slot = "placement"
    family = "Hybrid memory"
    fetches_tokens: ClassVar[bool] = False
    """Whether a decode step reads single tokens from the next tier, and not whole pages."""

    @property
    def resident_bytes(self) -> int:
        return 0

    @property
    def draft_cache_tokens(self) -> int:
        """How many of each head's most attended tokens are also held in memory, for the model to draft on."""
        return 0

    @property
    def uses_workers(self) -> bool:
        """Whether worker processes hold the offloaded pages and attend to them."""
        return False

    def within(self, resident_bytes: int) -> Self:
        """Return the same placement with at most this much resident."""
        return self

    def input_projections(self, model: ModelContext) -> dict[int, Projection]:
        """Return the layers that store their attention's input, each with what rebuilds its keys and values."""
        return {}
