"""The C++ kernels, behind the contract in `plan.py`."""

import functools
import math

import numpy as np
import torch  # before the native module, which must find PyTorch's OpenMP runtime already loaded
from torch import Tensor

from kvfold.errors import SpillError
from kvfold.kernels import _native
from kvfold.kernels.descriptors import NO_SLAB, in_memory, on_shelf
from kvfold.kernels.plan import Kernel, Plan, Queries, Reduction, Sparsity, Tape
from kvfold.pages.indexing import Indices
from kvfold.pages.shelf import FarSlab
from kvfold.pages.slab import Slab
from kvfold.pages.summaries import Summaries
from kvfold.pages.tables import Tables
from kvfold.placement.checksums import CheckedFile

THREADED: bool = _native.THREADED

_export = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
_SUMMARIES = {"sketch": 0, "boxes": 1}
_REDUCTIONS = {"sum": 0, "max": 1, "votes": 2}


def kernels() -> list[Kernel]:
    """Those that this CPU can run, fastest first."""
    return [
        Kernel(
            name,
            functools.partial(_Native, name),
            functools.partial(_tally, name),
            None if name == "cpu-portable" else functools.partial(_multiply, name),
            is_sparse=True,
            tape=functools.partial(_native.Tape, name),
        )
        for name in _native.kernel_names()
    ]


class _Native:
    def __init__(self, name: str, plan: Plan) -> None:
        keys, values = plan.keys, plan.values
        self._pool = keys.pool  # whose files must stay open
        self._plan = _native.Plan(
            name,
            _slabs(keys),
            *(keys.pages, keys.spans, keys.width),
            *(values.pages, values.spans, values.width),
            plan.sequences,
            plan.layers,
            plan.kv_heads,
            plan.window,
            plan.first_visible,
            np.empty(plan.buffer_bytes, np.uint8),
            plan.summaries and _index(plan.summaries),
            False,
            *(_programs(keys), _programs(values)),
            plan.is_latent,
        )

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
        rows, heads, tokens, _ = queries.shape
        # NumPy allocates several times faster than torch, which shows in a decode step.
        output = np.zeros((rows, tokens, heads, values.shape[-1]), np.float32)
        log_sum_exp = np.empty((rows, tokens, heads), np.float32)
        log_sum_exp.fill(-math.inf)
        try:
            self._plan.run(
                layer,
                _capsule(queries),
                _capsule(keys),
                _capsule(values),
                scale,
                softcap,
                None if sink_logits is None else _capsule(sink_logits.float()),
                output,
                log_sum_exp,
                torch.get_num_threads(),
                sparsity and _pattern(sparsity),
            )
        except _native.ReadError as error:
            raise _unreadable(error) from None
        return torch.from_numpy(output), torch.from_numpy(log_sum_exp)

    def play(self, tape: Tape, layer: int, is_packed: bool, buffers: list[int]) -> None:
        try:
            self._plan.play(tape, layer, is_packed, buffers, torch.get_num_threads())
        except _native.ReadError as error:
            raise _unreadable(error) from None


def _tally(
    name: str,
    keys: Tables,
    queries: Queries,
    visible: Indices,
    softcap: float,
    reduction: Reduction,
    latents: Tables | None = None,
) -> Tensor:
    output = np.zeros((len(keys.spans), keys.lengths.max()), np.float32)
    try:
        _native.tally(
            name,
            _slabs(keys),
            keys.pages,
            keys.spans,
            queries.vectors.contiguous().numpy(),
            queries.log_sum_exp.contiguous().numpy(),
            visible.astype(np.int32),
            softcap,
            _REDUCTIONS[reduction],
            output,
            torch.get_num_threads(),
            latents and (latents.pages, latents.spans, latents.width),
        )
    except _native.ReadError as error:
        raise _unreadable(error) from None
    return torch.from_numpy(output)


def _multiply(name: str, numbers: Tensor, weight: Tensor) -> Tensor:
    result = numbers.new_empty((*numbers.shape[:-1], weight.shape[0]))
    _native.linear(
        name, _export(numbers.contiguous()), _export(weight.contiguous()), _export(result), torch.get_num_threads()
    )
    return result


def _unreadable(error: OSError) -> SpillError:
    return SpillError(f"Cannot read the cache's spill file: {error}. Call reset(), or use a new cache.")


def _slabs(tables: Tables) -> list[object]:
    return [_describe(slab) if slab else NO_SLAB for slab in tables.pool.slabs]


def _describe(slab: Slab | FarSlab) -> object:
    if isinstance(slab, Slab):
        return in_memory(slab.page, slab.array)
    file = slab.backing if isinstance(slab.backing, CheckedFile) else None
    return on_shelf(slab.page, len(slab.references), file, slab.block.nbytes, slab.block.by_token)


def _programs(tables: Tables) -> object:
    if not (coding := tables.coding):
        return None
    own = coding.programs
    return own.steps, own.heads, own.book, own.row_width, own.header_bytes, coding.headers, coding.turns


def _pattern(sparsity: Sparsity) -> object:
    bands = (np.ascontiguousarray(own, np.int32) for own in (sparsity.first, sparsity.opening))
    masks = (
        None if own is None else np.ascontiguousarray(own).view(np.uint8) for own in (sparsity.asking, sparsity.blocks)
    )
    own = sparsity.columns
    columns = own and (np.ascontiguousarray(own.indices, np.int32), own.keys.numpy(), own.values.numpy())
    return *bands, sparsity.dilation, *masks, columns


def _index(summaries: Summaries) -> object:
    rule = summaries.rule
    return (
        (_SUMMARIES[rule.summary], rule.bits, summaries.keys.tokens, rule.entry_tokens, rule.top),
        summaries.table,
        summaries.covered,
        np.empty(summaries.scratch_bytes, np.uint8),
        summaries.kept_tokens,
        summaries.kept_records,
    )


def _capsule(tensor: Tensor) -> object:
    return _export(tensor if tensor.stride(-1) == 1 else tensor.contiguous())
