from collections.abc import Callable, Sequence
import enum
from typing import Annotated

import numpy
from numpy.typing import NDArray


class ReadError(OSError):
    pass

def kernel_names() -> list[str]:
    """The kernels that this CPU can run, fastest first."""

def is_threaded() -> bool: ...

class PageKind(enum.Enum):
    float32 = 0

    float16 = 1

    bfloat16 = 2

    rows = 3

    columns = 4

    int32 = 5

    coded = 6

class PageFormat:
    def __init__(self, *, kind: PageKind, bits: int, tokens: int, width: int, group: int) -> None: ...

class SpillFile:
    def __init__(self, *, descriptor: int, checksum_key: Annotated[NDArray[numpy.uint32], dict(shape=(None,), order='C', device='cpu', writable=False)], stamps: Annotated[NDArray[numpy.uint32], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

class Slab:
    @staticmethod
    def in_memory(format: PageFormat, data: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu', writable=False)]) -> Slab: ...

    @staticmethod
    def offloaded(format: PageFormat, *, pages: int, page_bytes: int, block_bytes: int, by_token: bool, file: SpillFile | None) -> Slab:
        """Without a file, another process attends to them."""

class Coding:
    def __init__(self, *, steps: Annotated[NDArray[numpy.int32], dict(shape=(None, 11), order='C', device='cpu', writable=False)], programs: Annotated[NDArray[numpy.int32], dict(shape=(None, 3), order='C', device='cpu', writable=False)], book: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], row_width: int, header_bytes: int, headers: Annotated[NDArray[numpy.int32], dict(order='C', device='cpu', writable=False)], turns: Annotated[NDArray[numpy.float32], dict(shape=(None, 2, None), order='C', device='cpu', writable=False)]) -> None: ...

class PageSpans:
    def __init__(self, *, pages: Annotated[NDArray[numpy.int32], dict(order='C', device='cpu', writable=False)], spans: Annotated[NDArray[numpy.int32], dict(shape=(None, None, 4), order='C', device='cpu', writable=False)], width: int, coding: Coding | None = None) -> None: ...

class Summary(enum.Enum):
    sketch = 0

    boxes = 1

class SelectionRule:
    def __init__(self, *, summary: Summary, bits: int, page_tokens: int, entry_tokens: int, top: int) -> None: ...

class PageIndex:
    def __init__(self, *, rule: SelectionRule, pages: Annotated[NDArray[numpy.int32], dict(order='C', device='cpu', writable=False)], covered: Annotated[NDArray[numpy.int32], dict(shape=(None, 3), order='C', device='cpu', writable=False)], scratch: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')], kept_tokens: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order='C', device='cpu')], kept_records: Annotated[NDArray[numpy.uint8], dict(shape=(None, None, None), order='C', device='cpu')]) -> None: ...

class Columns:
    def __init__(self, *, indices: Annotated[NDArray[numpy.int32], dict(shape=(None, None, None), order='C', device='cpu', writable=False)], keys: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C', device='cpu', writable=False)], values: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C', device='cpu', writable=False)]) -> None: ...

class Sparsity:
    def __init__(self, *, first: Annotated[NDArray[numpy.int32], dict(shape=(None, None, None), order='C', device='cpu', writable=False)], opening: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order='C', device='cpu', writable=False)], dilation: int, asking: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None, blocks: Annotated[NDArray[numpy.uint8], dict(shape=(None, None, None, None), order='C', device='cpu', writable=False)] | None, columns: Columns | None) -> None: ...

class Verification:
    def __init__(self, *, stores_float16: bool, draft_slabs: Sequence[Slab | None], draft_keys: PageSpans | None, draft_values: PageSpans | None) -> None: ...

class AttentionMetadata:
    def __init__(self, *, kernel: str, slabs: Sequence[Slab | None], keys: PageSpans, values: PageSpans, sequences: Annotated[NDArray[numpy.int32], dict(shape=(None, 3), order='C', device='cpu', writable=False)], layers: int, kv_heads: int, window: int, first_visible: Annotated[NDArray[numpy.int32], dict(order='C', device='cpu', writable=False)] | None, fetch_buffer: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')] | None, index: PageIndex | None = None, stored_only: bool = False, is_latent: bool = False, verification: Verification | None = None, biases: PageSpans | None = None) -> None: ...

    def run(self, layer: int, queries: Annotated[NDArray, dict(shape=(None, None, None, None), device='cpu', writable=False)], keys: Annotated[NDArray, dict(shape=(None, None, None, None), device='cpu', writable=False)], values: Annotated[NDArray, dict(shape=(None, None, None, None), device='cpu', writable=False)], *, scale: float, softcap: float, sink_logits: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, output: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C', device='cpu')], log_sum_exp: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None), order='C', device='cpu')], threads: int, sparsity: Sparsity | None = None, query_tokens: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None) -> None: ...

def write_rows(kernel: str, slabs: Sequence[Slab | None], pages: Annotated[NDArray[numpy.int32], dict(shape=(None,), order='C', device='cpu', writable=False)], rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], tokens: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu', writable=False)], threads: int) -> None:
    """Writes float32 token i to a row of a float32 or float16 page."""

def read_tokens(*, kernel: str, slabs: Sequence[Slab | None], spans: PageSpans, begin: int, output: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None), device='cpu')], cos: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], sin: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], interleaved: bool, threads: int) -> None:
    """
    Fills `output` with each head's tokens from `begin` on, rotated by these angles.
    """

class Reduction(enum.Enum):
    sum = 0

    max = 1

    votes = 2

def attention_scores(*, kernel: str, slabs: Sequence[Slab | None], keys: PageSpans, latents: PageSpans | None, queries: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C', device='cpu', writable=False)], log_sum_exp: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None), order='C', device='cpu', writable=False)], visible: Annotated[NDArray[numpy.int32], dict(shape=(None, None, 2), order='C', device='cpu', writable=False)], softcap: float, reduction: Reduction, output: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], threads: int) -> None: ...

class WeightFormat(enum.Enum):
    q8_0 = 0

    q4_0 = 1

    q4_k = 2

    q5_k = 3

    q6_k = 4

class Weights:
    def __init__(self, matrix: Annotated[NDArray, dict(shape=(None, None), order='C', device='cpu', writable=False)], bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None) -> None: ...

    @staticmethod
    def tiled(tiles: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu', writable=False)], *, format: WeightFormat, is_rotated: bool, outputs: int, inputs: int, bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)] | None = None) -> Weights: ...

def linear(kernel: str, input: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu', writable=False)], weights: Weights, result: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu')], threads: int) -> None: ...

def quantize(kernel: str, *, source: Weights, target: Weights, feedback: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None, threads: int) -> None: ...

def repack_gguf(rows: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order='C', device='cpu', writable=False)], *, target: Weights, threads: int) -> None: ...

def widen_rows(kernel: str, weights: Weights, row_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], result: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], threads: int) -> None: ...

class Activation(enum.Enum):
    silu = 0

    gelu_tanh = 1

class RmsNorm:
    def __init__(self, weight: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], *, epsilon: float, offset: float) -> None: ...

class LmHead:
    def __init__(self, weights: Weights, *, divisor: float, softcap: float) -> None: ...

class FeedForward:
    @staticmethod
    def mlp(*, gate: Weights, up: Weights, down: Weights, activation: Activation) -> FeedForward: ...

    @staticmethod
    def experts(*, router: Weights, gate_up: Weights, down: Weights, activation: Activation, top_k: int, renormalises: bool) -> FeedForward: ...

class DecoderLayer:
    def __init__(self, *, attention_norm: RmsNorm, query: Weights, key: Weights, value: Weights, output: Weights, query_norm: RmsNorm | None, key_norm: RmsNorm | None, rope: int | None, attention_scale: float, attention_softcap: float, attention_output_norm: RmsNorm | None, mlp_norm: RmsNorm, mlp: FeedForward, mlp_output_norm: RmsNorm | None, residual_scale: float) -> None: ...

class Rope:
    def __init__(self, inverse_frequencies: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], scale: float) -> None: ...

class LayerGroup:
    def __init__(self, *, metadata: AttentionMetadata, layers: Sequence[int], keys: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None, None), order='C', device='cpu')], values: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None, None), order='C', device='cpu')], queries: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None, None), order='C', device='cpu')] | None, log_sum_exp: Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C', device='cpu')] | None, peak_range: Annotated[NDArray[numpy.float32], dict(shape=(2), order='C', device='cpu')]) -> None: ...

class Segment:
    def __init__(self, *, rows: int, tokens: int, groups: Sequence[LayerGroup], attend: Callable[[int, Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C')], Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C')], Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C')]], Annotated[NDArray[numpy.float32], dict(shape=(None, None, None, None), order='C')]] | None) -> None: ...

class Decoder:
    def __init__(self, *, kernel: str, embedding: Weights, lookup_scale: float, input_scale: float, layers: Sequence[DecoderLayer], final_norm: RmsNorm, head_dim: int) -> None: ...

    def forward(self, *, segments: Sequence[Segment], token_ids: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)] | None, embeddings: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)] | None, positions: Annotated[NDArray[numpy.int64], dict(shape=(None,), order='C', device='cpu', writable=False)], ropes: Sequence[Rope], output_tokens: Sequence[int] | None, head: LmHead | None, output: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')], threads: int) -> None: ...
