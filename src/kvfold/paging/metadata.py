"""What a group of layers gives an attention backend: where its tokens are, and the queries that have attended."""

from dataclasses import dataclass

from torch import Tensor

from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.spans import PageSpans
from kvfold.paging.summaries import Summaries


@dataclass(frozen=True)
class AttentionMetadata:
    """What is the same for every layer of a step. Heads are ordered [sequence, layer, KV head]."""

    keys: PageSpans
    values: PageSpans
    sequences: Indices
    """int32 [sequences, 3]: the row, the start and the count of each sequence's new tokens in the step's tensors."""
    layers: int
    kv_heads: int
    window: int = 0
    """A query sees this many tokens, up to its own. 0 is all."""
    first_visible: Indices | None = None
    """int32 [heads, most new tokens]: for heads with gaps, the index of the first token in each query's window."""
    buffer_bytes: int = 0
    """The most of the far pages that may be in memory at a time."""
    summaries: Summaries | None = None
    """With these, a sequence that has one new token reads only the best of the tokens that they cover."""
    is_latent: bool = False
    """Whether a query goes on past the width of keys, and the rest of it meets the values."""


@dataclass(frozen=True)
class Queries:
    """Queries that have attended, for each of some heads."""

    vectors: Tensor
    """float32 [heads, tokens, query heads of the group, width], already multiplied by the model's scale."""
    log_sum_exp: Tensor
    """float32 [heads, tokens, query heads of the group]"""
    positions: Indices
    """[heads, tokens], and -1 where there is no query."""

    def select(self, heads: Indices) -> "Queries":
        chosen = on_device(heads, self.vectors.device)
        return Queries(self.vectors[chosen], self.log_sum_exp[chosen], self.positions[heads])
