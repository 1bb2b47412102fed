"""The contract of a scorer. Like the other recipe parts, scorers can be built without importing torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_TOKENS, PAGE_TOKENS
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the cache must keep track of for a scorer. It counts in `Stats.bytes`."""

    last_queries: int = 0
    """For `recent_attention` and `recent_votes`."""
    total_attention: bool = False
    query_moments: bool = False

    @property
    def queries(self) -> bool:
        return bool(self.last_queries or self.total_attention or self.query_moments)


@dataclass(frozen=True, kw_only=True)
class Scorer(Method, ABC):
    """Ranks the tokens of one KV head. The cache keeps the protected ones and the highest scores.

    A subclass sets `name`, implements `score`, and declares any options as dataclass fields.
    """

    axis = "scorer"
    comparable: ClassVar[bool] = True
    """Whether the scores of different heads are on one scale, as `adakv` needs."""
    continuous: ClassVar[bool] = False
    """Whether the size that `keep` gives the prompt also holds through the reply."""

    budget: int | None = None
    """Tokens for each KV head."""
    keep: float | None = None
    """The share of the prompt to keep."""
    sinks: int = 0
    """The first tokens are never evicted."""
    recent: int = 0
    """Nor are the last."""
    slack: int | None = None
    """How far a reply may take a head past its budget before it is cut back."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("budget", "sinks", "recent"):
            self._require(option, 0 <= (getattr(self, option) or 0) <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")
        self._require("keep", self.keep is None or 0 < self.keep <= 1, "above 0 and at most 1")
        self._require("slack", 0 <= (self.slack or 0) <= 2 * PAGE_TOKENS, f"from 0 to {2 * PAGE_TOKENS}")
        if self.budget is not None and self.keep is not None:
            raise RecipeError(f"{self.name} takes budget ({self.budget}) or keep ({self.keep}), not both.")
        sinks, recent = self.protected(0)
        if self.budget is not None and self.budget <= sinks + recent:
            raise RecipeError(
                f"{self.name}: budget ({self.budget}) must exceed the {sinks + recent} protected tokens: "
                f"{sinks} sinks and the last {recent}."
            )

    @abstractmethod
    def score(self, head: "HeadView") -> "Tensor":
        """One number for each of the head's tokens. Of two equal ones, the newer token stays."""

    @property
    def needs(self) -> Needs:
        return Needs()

    def protected(self, budget: int) -> tuple[int, int]:
        """How many of the first and of the last tokens must stay."""
        return self.sinks, self.recent

    def slack_for(self, budget: int) -> int:
        """Cutting rewrites a head, so it pays to do it seldom."""
        return min(max(budget // 8, 8), PAGE_TOKENS) if self.slack is None else self.slack

    def cut_to(self, count: int, budget: int) -> int:
        """How many tokens are left of a head that has passed its budget."""
        return budget
