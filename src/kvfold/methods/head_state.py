"""State that a method keeps for each KV head, beside its pages."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from kvfold.methods.lazy import indexing, np, torch

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.evictor import EvictingGroupCache
    from kvfold.methods.eviction.view import Candidates
    from kvfold.paging.indexing import Indices


class HeadState:
    """Every tensor or array among its attributes has the heads as its first axis.

    A `StatefulGroupCache` forks, joins, counts and saves them with its heads. Their names are in saved files.
    """

    def arrays(self) -> dict[str, Tensor | Indices]:
        kinds = torch.Tensor, np.ndarray
        return {name: value for name, value in vars(self).items() if isinstance(value, kinds)}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def most_bytes(self, longest: int) -> int:
        """Return its size once the longest head holds this many tokens."""
        return self.nbytes

    def select(self, heads: Indices) -> Self:
        """Return a copy with only these heads, which may repeat."""
        selected = copy.copy(self)
        for name, array in self.arrays().items():
            rows = array[indexing.on_device(heads, array.device)] if isinstance(array, torch.Tensor) else array[heads]
            setattr(selected, name, rows)
        return selected

    def join(self, others: Sequence[Self]) -> Self:
        """Return a copy with these heads, and then the others'."""
        joined, states = copy.copy(self), [copy.copy(state) for state in (self, *others)]
        for state in states:
            joined.grow_to_match(state)
        for state in states:
            state.grow_to_match(joined)
        for name, array in self.arrays().items():
            pieces = [getattr(state, name) for state in states]
            setattr(joined, name, torch.cat(pieces) if isinstance(array, torch.Tensor) else np.concatenate(pieces))
        return joined

    def grow_to_match(self, other: Self) -> None:
        """Make room for as much in each head as `other` has, if that is more."""

    def before_cut(self, candidates: Candidates, kept: list[Indices]) -> None:
        """See the tokens of some heads before a scorer evicts all but the `kept` entries."""

    def after_cut(self, group_cache: EvictingGroupCache, heads: Indices) -> None:
        """Change these heads once a scorer has evicted from them."""
