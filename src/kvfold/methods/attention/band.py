"""The base of the methods whose queries see only the first tokens and a window, and whose cache drops the others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from kvfold.methods.attention.base import AttentionMethod, AttentionStep, State, with_sparsity
from kvfold.methods.base import Method
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.lazy import backend, np
from kvfold.paging.layout import BAND_SLACK
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from kvfold.kernels.backend import SparseAttend
    from kvfold.methods.context import KVCacheGroup
    from kvfold.methods.group_caches import BandGroupCache
    from kvfold.paging.group_cache import GroupCache
    from kvfold.paging.pool import Pool


@dataclass(frozen=True, kw_only=True)
class BandMethod(AttentionMethod[State], ABC):
    needs_keys_by_token = True
    looks_ahead = False

    @property
    @abstractmethod
    def band(self) -> tuple[int, int]:
        """How many of the first tokens a query sees, and how far back its window reaches."""

    @property
    def most_tokens(self) -> int | None:
        return sum(self.band) + BAND_SLACK

    def conflict(self, other: Method) -> str | None:
        return "both decide which tokens stay" if isinstance(other, Scorer) else super().conflict(other)

    def check_sizable(self) -> None:
        raise RecipeError(f"plan does not size {self.name}. Measure it with kvfold eval.")

    def make_group_cache(self, state: State, pool: Pool, group: KVCacheGroup, rows: int) -> GroupCache:
        from kvfold.methods.group_caches import BandGroupCache

        return BandGroupCache(pool, group, rows, self.band)


def attend_to_band(attend: SparseAttend, step: AttentionStep[State], dilation: int = 1) -> SparseAttend:
    """Return an `attend` that reads only the band of the step's `BandGroupCache`."""
    group_cache = cast("BandGroupCache", step.group_cache)
    first = step.by_head(group_cache.first_keys(step.offsets))[:, 0]
    sparsity = backend.Sparsity(first, np.full(first.shape[:2], group_cache.opening), dilation)
    return with_sparsity(attend, lambda layer: sparsity)
