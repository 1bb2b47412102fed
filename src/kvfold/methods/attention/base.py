"""The role of an attention method, and what a forward pass shows to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, cast

from kvfold.methods.base import Method, ModelTraits
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.lazy import backend, np
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.kernels.backend import SparseAttend, Sparsity
    from kvfold.methods.context import KVCacheGroup, ModelContext
    from kvfold.models.forward_context import ModuleOverrides
    from kvfold.paging.group_cache import GroupCache
    from kvfold.paging.indexing import Indices, Mask
    from kvfold.paging.pool import Pool

State = TypeVar("State")


@dataclass(frozen=True, kw_only=True)
class AttentionMethod(Method, Generic[State]):
    """Changes what attention computes in some layers, usually by implementing `wrap`.

    `State` is what `bind` prepares for one model, such as calibrated weights. A cache and its forks share it, so
    whatever belongs to one text must lie in a `HeadState`. The traits' defaults are the safe ones.
    """

    slot = "pattern"
    family = "Attention"
    changes_prefill = True
    needs_full_attention = True
    supports_selection: ClassVar[bool] = False
    """Whether it leaves a decode step free to read only the tokens that another method's `selection` chooses."""
    undoes_rotary: ClassVar[bool] = False
    """Whether it undoes the rotary embedding. Positions must then count from 0, and a group has one embedding."""

    @property
    def depends_on_passes(self) -> bool:
        return True

    @property
    def looks_ahead(self) -> bool:
        """Whether a token's output may depend on later tokens of its pass, so that cropping those leaves a trace."""
        return self.depends_on_passes

    @property
    def is_sparse(self) -> bool:
        """Whether it needs a kernel that takes a `Sparsity`."""
        return True

    @property
    def overrides_modules(self) -> bool:
        """Whether it has `overrides`. The native decoder calls no modules, so the model then runs on transformers'."""
        return type(self).overrides is not AttentionMethod.overrides

    def conflict(self, other: Method) -> str | None:
        if other.selection and not self.supports_selection:
            return "both choose what a decode step reads"
        if self.slot == "pattern" and other.slot == "routing":
            return "both choose the queries and the keys of a layer's attention"
        if self.slot == "pattern" and isinstance(other, Scorer) and other.needs.total_attention:
            return f"{other.name} adds up attention that is never computed"
        return None

    def check_model(self, model: ModelTraits) -> None:
        super().check_model(model)
        if self.calibrated_as and model.has_mla:
            raise RecipeError(f"{self.name} is fitted to ordinary heads, so it does not go with latent attention.")
        if self.calibrated_as and model.shares_kv:
            raise RecipeError(f"{self.name} is fitted to each layer's own keys, and this model's layers share them.")

    # When a cache is built

    def acts_on(self, layer: int) -> bool:
        """Return whether it changes this layer, which has full attention. It is for the default `bind`."""
        return True

    def bind(self, model: ModelContext) -> tuple[Iterable[int], State]:
        """Return the layers that it acts on, which are grouped apart from the others, and its state for the model."""
        return filter(self.acts_on, model.full_layers), cast(State, None)

    def make_group_cache(self, state: State, pool: Pool, group: KVCacheGroup, rows: int) -> GroupCache | None:
        """Return the cache of a group that it acts on, if the usual kind will not do."""
        return None

    def equip(self, state: State, group_cache: GroupCache, group: KVCacheGroup) -> None:
        """Add its `HeadState` to the new cache of a group that it acts on."""

    # In each forward pass

    def wrap(self, attend: SparseAttend, step: AttentionStep[State]) -> SparseAttend:
        """Return what the step's layers call in place of `attend`.

        The native decoder calls back into Python for each layer, unless this returns `attend` itself.
        """
        return attend

    def overrides(self, state: State, batch: RoutableBatch, *, is_decoding: bool) -> ModuleOverrides:
        """Return what some modules run in place of their `forward`. `bind` must have attached those modules.

        They must run between the first layer's attention and the last one's, as the batch exists only then.
        """
        return {}

    # For prefix caching and for sizing

    def context_len(self, prompt_len: int) -> int | None:
        """Return how many of a prompt's first tokens come out as they would in any longer prompt.

        None means that no token's attention depends on where the prompt ends.
        """
        return None

    @property
    def anchored_blocks(self) -> tuple[int, int] | None:
        """If the context is prefilled in blocks that see only themselves and the first tokens: those tokens' count,
        and a block's. The store then finds a block whatever the blocks before it hold.
        """
        return None

    @property
    def most_tokens(self) -> int | None:
        """The most tokens that a head holds, if it bounds them in every layer with full attention."""
        return None


@dataclass(frozen=True, eq=False)
class Binding(Generic[State]):
    """An attention method with what its `bind` returned for one model."""

    method: AttentionMethod[State]
    layers: frozenset[int]
    state: State


@dataclass(frozen=True)
class AttentionStep(Generic[State]):
    """One group of layers in one forward pass. `attend` takes a layer's index within `layers`."""

    state: State
    group_cache: GroupCache
    layers: list[int]
    sequences: Indices
    """[sequences, 3]: the row, the start and the count of each sequence's new tokens in the pass's tensors."""
    prompt_lengths: Indices | None
    """In a prefill, each sequence's length at the end of its prompt, of which this pass may be a chunk."""
    protected_sinks: int = 0
    """How many of the first tokens the recipe's scorer never evicts."""

    @property
    def offsets(self) -> Indices:
        """Counts the new tokens of the sequence that has the most."""
        return np.arange(self.sequences[:, 2].max())

    @property
    def positions(self) -> Indices:
        """[sequences, new tokens]: how many tokens came before each."""
        return self.by_head(self.group_cache.seen)[:, 0, :1] + self.offsets

    def by_head(self, array: Indices) -> Indices:
        """Reshape [heads, ...] to [sequences, layers, KV heads, ...]."""
        return array.reshape(len(self.sequences), self.group_cache.layers, self.group_cache.kv_heads, *array.shape[1:])

    def spans(self) -> Iterator[tuple[int, int, slice]]:
        """Yield each sequence that has new tokens, with their row and their columns."""
        for sequence, (row, start, count) in enumerate(self.sequences.tolist()):
            if count:
                yield sequence, row, slice(start, start + count)

    def restrict(self, attend: SparseAttend, first: Indices, sinks: int = 0) -> SparseAttend:
        """Return an `attend` in which a query reads only the first `sinks` tokens, and those from position `first` on.

        `first` has the shape of `positions`. The kernels skip the other keys.
        """
        heads = self.group_cache.head_ids().ravel()
        first_keys = self.by_head(self.group_cache.index_at(heads, first.repeat(len(heads) // len(first), axis=0)))
        sink_ends = self.group_cache.index_at(heads, np.full((len(heads), 1), sinks))[:, 0]
        # A scorer may have shifted its sinks to later positions, and they are still the first keys.
        opening = self.by_head(np.maximum(sink_ends, min(self.protected_sinks, sinks)))
        return with_sparsity(attend, lambda layer: backend.Sparsity(first_keys[:, layer], opening[:, layer]))


class RoutableBatch(Protocol):
    """What `overrides` may use of the forward batch."""

    @property
    def positions(self) -> Tensor: ...

    def select_heads(self, layer: int, heads: Mask) -> None: ...

    def select_tokens(self, layer: int, wanted: Mask) -> Tensor | None: ...


def with_sparsity(attend: SparseAttend, sparsity_of: Callable[[int], Sparsity]) -> SparseAttend:
    """Return an `attend` that reads only the keys which `sparsity_of(layer)` lists."""

    def attend_sparsely(
        layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        return attend(layer, queries, keys, values, sparsity=sparsity_of(layer), **options)

    return attend_sparsely


def blend(output: Tensor, sums: Tensor, bias: Tensor) -> Tensor:
    """Merge softmax attention's `output` with a linear state's, by log-sum-exp. An empty state changes nothing.

    `sums` are the state's weighted values and, last, its total weight. That total times exp(`bias`) is relative to the
    weight of all that `output` has seen.
    """
    total = sums[..., -1:].clamp(min=1e-30)
    share = (total.log() + bias.unsqueeze(-1)).sigmoid() * (sums[..., -1:] > 0)
    return output + share.nan_to_num() * (sums[..., :-1] / total - output)
