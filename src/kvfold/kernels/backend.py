"""The contract between the cache and its attention backends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from kvfold.paging.indexing import Indices, Mask
from kvfold.paging.layout import Layouts
from kvfold.paging.metadata import AttentionMetadata, Queries
from kvfold.paging.pool import PlainWriter, Writer
from kvfold.paging.spans import PageSpans


class Attend(Protocol):
    def __call__(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        softcap: float = 0.0,
        sink_logits: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends to the layer's stored tokens and, causally, to the new `keys` and `values`. It changes nothing.

        Inputs are [rows, heads, tokens, head_dim], without gradients. If there are fewer queries than keys, they are
        those of the last tokens. Pages that a worker holds are left out.
        It returns the float32 output, [rows, tokens, query heads, value head_dim], and its
        log-sum-exp, [rows, tokens, query heads]. Outside every sequence these are 0 and minus infinity.
        """


class NativeAttend:
    """An `Attend` that the native decoder can call itself, with no Python between two layers."""

    native_metadata: Any


@dataclass(frozen=True)
class Columns:
    """Single keys that all queries of a head read. Tensors are float32 [sequences, query heads, columns, head_dim]."""

    indices: Indices
    """[sequences, query heads, columns], rising. Those past the head's end are ignored."""
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Sparsity:
    """The keys that each query of one layer reads, by their index among the stored and the new keys.

    A query reads its *band*, which ends at its own key. Before the band it reads the opening, its tile's blocks and the
    columns.
    """

    first: Indices
    """[sequences, KV heads, most new tokens]: where each band begins."""
    opening: Indices
    """[sequences, KV heads]: how many of the first keys every query reads."""
    dilation: int = 1
    """A band holds every `dilation`-th key, counting back from its last."""
    asking: Mask | None = None
    """[sequences, query heads]: which heads attend. The others read nothing, and give zeros."""
    blocks: Mask | None = None
    """[sequences, query heads, tiles, blocks]: which blocks of keys each tile of queries reads. Tiles and blocks are
    aligned to the head's first key, and tile 0 holds its first new token.
    """
    columns: Columns | None = None


class SparseAttend(Protocol):
    def __call__(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        scale: float,
        softcap: float = 0.0,
        sink_logits: Tensor | None = None,
        sparsity: Sparsity | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `Attend`, with an optional `sparsity`. The heads must have no sliding window and no coded pages."""


Reduction = Literal["sum", "max", "votes"]


class AttentionScores(Protocol):
    def __call__(
        self,
        keys: PageSpans,
        queries: Queries,
        visible: Indices,
        softcap: float,
        reduction: Reduction,
        latents: PageSpans | None = None,
    ) -> Tensor:
        """Return float32 [heads, most keys]: each key's weights `exp(score - log_sum_exp)`, reduced over the queries.

        The weights are never all held at once. "votes" counts those above 1; the other reductions cap them at 1.
        `visible` is [heads, tokens, 2]: the begin and the end of the keys that each query sees. `latents` are the
        values, in latent attention.
        """


class ReadTokens(Protocol):
    def __call__(self, spans: PageSpans, begin: int, output: Tensor, angles: Tensor, interleaved: bool) -> None:
        """Fill float32 `output` [heads, tokens, head_dim] with each head's tokens from `begin` on.

        The leading pairs of channels are rotated by `angles`, which may be empty. Pages must be resident and not coded.
        """


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    prepare: Callable[[AttentionMetadata], Attend]
    """Checks the metadata, once per forward pass. The result is valid for a layer until that layer's heads change."""
    attention_scores: AttentionScores
    multiply: Callable[[Tensor, Tensor], Tensor] | None = None
    """A linear layer of float32 input and 16-bit weights, where that beats PyTorch. The native decoder needs it."""
    write: Writer | None = None
    """Quantises and writes tokens in place of the PyTorch codec."""
    write_plain: PlainWriter | None = None
    read_tokens: ReadTokens | None = None
    """Dequantises tokens in place of the PyTorch codec."""
    reads: Callable[[Layouts], bool] = lambda layouts: True
    """Whether the backend can attend to pages of these layouts."""
    is_sparse: bool = False
    """Whether `prepare` returns a `SparseAttend`."""
    takes_query_tokens: bool = False
    """Whether its `Attend` takes `query_tokens`: for one row, the rising indices of the tokens that have queries."""
    fills_draft_caches: bool = False
    """Whether it writes to the `draft_pages` of a `Verification`."""
