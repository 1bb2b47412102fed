"""The role of a scorer, and of the allocators that share out its budget."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kvfold.methods.base import Method
from kvfold.methods.quant.transforms import Modifier
from kvfold.paging.layout import MAX_TOKENS, PAGE_TOKENS, Layout
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvfold.methods.context import ModelContext
    from kvfold.methods.eviction.evictor import EvictingGroupCache
    from kvfold.methods.eviction.view import HeadView
    from kvfold.methods.head_state import HeadState
    from kvfold.methods.recipe import Recipe
    from kvfold.models.rotary import Rotary

PROTECTED_REPLAY_SCORE = 2  # above any attention weight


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

    slot = "scorer"
    family = "Eviction"
    depends_on_passes = True
    needs_keys_by_token = True
    comparable: ClassVar[bool] = True
    """Whether the scores of different heads are on one scale, as a head allocator needs."""
    continuous: ClassVar[bool] = False
    """Whether the size that `keep` gives the prompt also holds while decoding."""
    needs_replay: ClassVar[bool] = False
    """Whether it cuts only once a whole prompt has been prefilled, by `replay_scores`, and never while decoding."""
    replay_requests: ClassVar[tuple[str, ...]] = ()
    """The texts that its replay says to the model."""

    budget: int | None = None
    """Tokens for each KV head."""
    keep: float | None = None
    """The share of the prompt to keep."""
    sinks: int = 0
    """The first tokens are never evicted."""
    recent: int = 0
    """Nor are the last."""
    slack: int | None = None
    """How far decoding may take a head past its budget before it is cut back."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("budget", "sinks", "recent"):
            self.require(option, 0 <= (getattr(self, option) or 0) <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")
        self.require("keep", self.keep is None or 0 < self.keep <= 1, "above 0 and at most 1")
        self.require("slack", 0 <= (self.slack or 0) <= 2 * PAGE_TOKENS, f"from 0 to {2 * PAGE_TOKENS}")
        if self.budget is not None and self.keep is not None:
            raise RecipeError(f"{self.name} takes budget ({self.budget}) or keep ({self.keep}), not both.")
        sinks, recent = self.protected(0)
        if self.budget is not None and self.budget <= sinks + recent:
            raise RecipeError(
                f"{self.name}: budget ({self.budget}) must exceed the {sinks + recent} protected tokens: "
                f"{sinks} sinks and the last {recent}."
            )

    @abstractmethod
    def score(self, head: HeadView) -> Tensor:
        """Return one number for each of the head's tokens. Of two equal ones, the newer token stays."""

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def needs_queries(self) -> bool:
        return self.needs.queries

    @property
    def shifts_positions(self) -> bool:
        """Whether it moves keys so that positions count slots in the cache. A text may then outgrow the context."""
        return False

    def conflict(self, other: Method) -> str | None:
        if self.needs.query_moments and isinstance(other, Modifier):
            return f"it rotates stored vectors, whose basis {other.name} has changed. Use another scorer"
        return None

    @property
    def mla_conflict(self) -> str | None:
        return "moves whole queries by the rotary embedding" if self.needs.query_moments else None

    def protected(self, budget: int) -> tuple[int, int]:
        """Return how many of the first and of the last tokens must stay."""
        return self.sinks, self.recent

    def slack_for(self, budget: int) -> int:
        """Return `slack`, or its default. Cutting rewrites a head, so it pays to do it seldom."""
        return min(max(budget // 8, 8), PAGE_TOKENS) if self.slack is None else self.slack

    def cut_to(self, count: int, budget: int) -> int:
        """Return how many tokens are left of a head that has passed its budget."""
        return budget

    def find_rotaries(self, model: ModelContext) -> dict[int, Rotary]:
        """Return each layer's rotary embedding if it needs them, and else nothing."""
        return model.rotaries if self.needs.query_moments else {}

    def head_states(self, heads: int, keys: Layout, device: torch.device) -> dict[str, HeadState]:
        """Return what it keeps for each head beyond its `needs`, by the names that saved files use."""
        return {}

    def head_state_bytes(self, keys: Layout) -> int:
        """Return the size of `head_states` for one head."""
        return 0

    def replay_scores(self, replay: Replay) -> list[Tensor]:
        """Return [heads, positions] for each group. `score` then finds them as `replay_attention`."""
        raise NotImplementedError


@dataclass(frozen=True)
class ReplayPrompt:
    """The token ids that go around a replay. Without a tokenizer, all are empty."""

    opening: tuple[int, ...] = ()
    """What the chat template puts before the user's text."""
    requests: tuple[tuple[int, ...], ...] = ()
    """The scorer's `replay_requests`."""
    closing: tuple[int, ...] = ()
    """What the template puts between the user's text and the reply."""


@dataclass(frozen=True)
class Replay:
    """One prefilled row, on top of which a scorer may run the model."""

    group_caches: list[EvictingGroupCache]
    ids: list[int]
    """The row's last tokens, which have not been cut before."""
    prompt: ReplayPrompt
    context_length: int | None
    run: Callable[[list[int], Callable[..., None]], None]
    """Runs some ids without storing them. For each layer it calls its second argument with the layer's group, its
    index in that group, and its scaled queries, keys and values, each [1, heads, tokens, head_dim]."""


@dataclass(frozen=True, kw_only=True)
class _Allocator(Method):
    """Makes budgets uneven. Their mean over heads and layers stays the scorer's."""

    family = "Eviction"

    def check_recipe(self, recipe: Recipe) -> None:
        if recipe.scorer is None:
            raise RecipeError(f"{self} shares out a scorer's budget. Add one, such as snapkv(keep=0.25).")


@dataclass(frozen=True, kw_only=True)
class HeadAllocator(_Allocator, ABC):
    slot = "head allocator"

    @abstractmethod
    def reserved(self, budget: int) -> int:
        """Return how many tokens each head is sure of. The heads of a layer compete for the rest."""


@dataclass(frozen=True, kw_only=True)
class LayerAllocator(_Allocator, ABC):
    slot = "layer allocator"

    @abstractmethod
    def budget_of(self, layer: int, layers: int, mean: float, tokens: int, protected: int) -> int:
        """Return the budget of one of `layers` like layers, in a row that has seen `tokens`."""
