"""The C++ kernels, behind the contract in `backend.py`."""

import functools
import math
import weakref
from typing import Any

import numpy as np
import torch  # before the native module, which must find PyTorch's OpenMP runtime already loaded
from torch import Tensor

from kvfold.kernels import _native
from kvfold.kernels.backend import AttentionBackend, NativeAttend, Reduction, Sparsity
from kvfold.kernels.descriptors import native_format, offloaded_slab
from kvfold.paging.indexing import Indices
from kvfold.paging.metadata import AttentionMetadata, Queries, Verification
from kvfold.paging.offload_segment import OffloadedSlab
from kvfold.paging.pool import Pool
from kvfold.paging.slab import Slab
from kvfold.paging.spans import PageSpans
from kvfold.paging.spill_file import CheckedFile
from kvfold.paging.summaries import Summaries
from kvfold.utils.errors import SpillError

THREADED = _native.is_threaded()

_resident_slabs: weakref.WeakKeyDictionary[Slab, _native.Slab] = weakref.WeakKeyDictionary()


def kernels() -> list[AttentionBackend]:
    """Return the backends that this CPU can run, fastest first."""
    return [
        AttentionBackend(
            name,
            functools.partial(_CpuAttend, name),
            functools.partial(_attention_scores, name),
            None if name == "cpu-portable" else functools.partial(_multiply, name),
            write_plain=functools.partial(_write_plain, name),
            read_tokens=functools.partial(_read_tokens, name),
            is_sparse=True,
            takes_query_tokens=True,
            fills_draft_caches=True,
        )
        for name in _native.kernel_names()
    ]


def export(tensor: Tensor) -> Any:
    """Return a capsule that the native module takes in place of an array. NumPy has no bfloat16."""
    return torch.utils.dlpack.to_dlpack(tensor if tensor.stride(-1) == 1 else tensor.contiguous())  # type: ignore[attr-defined]


def spill_error(error: OSError) -> SpillError:
    return SpillError(f"Cannot read the cache's spill file: {error}. Call reset(), or use a new cache.")


class _CpuAttend(NativeAttend):
    def __init__(self, name: str, metadata: AttentionMetadata) -> None:
        self._pool = metadata.keys.pool  # keeps the spill files open
        metadata, biases = metadata.joined()
        self.native_metadata = _native.AttentionMetadata(
            kernel=name,
            slabs=_slabs(self._pool),
            keys=_page_spans(metadata.keys),
            values=_page_spans(metadata.values),
            sequences=metadata.sequences,
            layers=metadata.layers,
            kv_heads=metadata.kv_heads,
            window=metadata.window,
            first_visible=metadata.first_visible,
            fetch_buffer=np.empty(metadata.buffer_bytes, np.uint8) if metadata.buffer_bytes else None,
            index=_index(metadata.summaries) if metadata.summaries else None,
            is_latent=metadata.is_latent,
            verification=_verification(metadata.verification) if metadata.verification else None,
            biases=_page_spans(biases) if biases else None,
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
        query_tokens: Indices | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, heads, tokens, _ = queries.shape
        # NumPy allocates several times faster than torch, which shows in a decode step.
        output = np.zeros((rows, tokens, heads, values.shape[-1]), np.float32)
        log_sum_exp = np.empty((rows, tokens, heads), np.float32)
        log_sum_exp.fill(-math.inf)
        try:
            self.native_metadata.run(
                layer,
                export(queries),
                export(keys),
                export(values),
                scale=scale,
                softcap=softcap,
                sink_logits=None if sink_logits is None else export(sink_logits.float()),
                output=output,
                log_sum_exp=log_sum_exp,
                threads=torch.get_num_threads(),
                sparsity=_sparsity(sparsity) if sparsity else None,
                query_tokens=None if query_tokens is None else query_tokens.astype(np.int32),
            )
        except _native.ReadError as error:
            raise spill_error(error) from None
        return torch.from_numpy(output), torch.from_numpy(log_sum_exp)


def _attention_scores(
    name: str,
    keys: PageSpans,
    queries: Queries,
    visible: Indices,
    softcap: float,
    reduction: Reduction,
    latents: PageSpans | None = None,
) -> Tensor:
    output = np.zeros((len(keys.spans), keys.lengths.max()), np.float32)
    try:
        _native.attention_scores(
            kernel=name,
            slabs=_slabs(keys.pool),
            keys=_page_spans(keys),
            latents=_page_spans(latents) if latents else None,
            queries=queries.vectors.contiguous().numpy(),
            log_sum_exp=queries.log_sum_exp.contiguous().numpy(),
            visible=visible.astype(np.int32),
            softcap=softcap,
            reduction=_native.Reduction[reduction],
            output=output,
            threads=torch.get_num_threads(),
        )
    except _native.ReadError as error:
        raise spill_error(error) from None
    return torch.from_numpy(output)


def _multiply(name: str, input: Tensor, weight: Tensor) -> Tensor:
    result = input.new_empty((*input.shape[:-1], weight.shape[0]))
    if result.numel():
        weights = _native.Weights(export(weight.contiguous()))
        _native.linear(name, export(input.contiguous()), weights, export(result), torch.get_num_threads())
    return result


def _write_plain(name: str, pool: Pool, pages: Indices, rows: Indices, tokens: Tensor) -> None:
    _native.write_rows(name, _slabs(pool), pages, rows, export(tokens), torch.get_num_threads())


def _read_tokens(name: str, spans: PageSpans, begin: int, output: Tensor, angles: Tensor, interleaved: bool) -> None:
    _native.read_tokens(
        kernel=name,
        slabs=_slabs(spans.pool),
        spans=_page_spans(spans),
        begin=begin,
        output=output.numpy(),
        cos=angles.cos().float().numpy(),
        sin=angles.sin().float().numpy(),
        interleaved=interleaved,
        threads=torch.get_num_threads(),
    )


def _slabs(pool: Pool) -> list[_native.Slab | None]:
    return [_slab(slab) if slab else None for slab in pool.slabs]


def _slab(slab: Slab | OffloadedSlab) -> _native.Slab:
    if isinstance(slab, OffloadedSlab):
        file = slab.backing if isinstance(slab.backing, CheckedFile) else None
        return offloaded_slab(slab.page, len(slab.references), file, slab.block.nbytes, slab.block.by_token)
    if (described := _resident_slabs.get(slab)) is None:
        described = _resident_slabs[slab] = _native.Slab.in_memory(native_format(slab.page), slab.array)
    return described


def _page_spans(spans: PageSpans) -> _native.PageSpans:
    if not (coding := spans.coding):
        return _native.PageSpans(pages=spans.pages, spans=spans.spans, width=spans.width)
    programs = coding.programs
    native_coding = _native.Coding(
        steps=programs.steps,
        programs=programs.heads,
        book=programs.book,
        row_width=programs.row_width,
        header_bytes=programs.header_bytes,
        headers=coding.headers,
        turns=coding.turns,
    )
    return _native.PageSpans(pages=spans.pages, spans=spans.spans, width=spans.width, coding=native_coding)


def _verification(verification: Verification) -> _native.Verification:
    pages = verification.draft_pages
    return _native.Verification(
        stores_float16=verification.stores_float16,
        draft_slabs=_slabs(pages[0].pool) if pages else [],
        draft_keys=_page_spans(pages[0]) if pages else None,
        draft_values=_page_spans(pages[1]) if pages else None,
    )


def _sparsity(sparsity: Sparsity) -> _native.Sparsity:
    asking, blocks = (
        None if mask is None else np.ascontiguousarray(mask).view(np.uint8)
        for mask in (sparsity.asking, sparsity.blocks)
    )
    native_columns = None
    if columns := sparsity.columns:
        indices = np.ascontiguousarray(columns.indices, np.int32)
        native_columns = _native.Columns(indices=indices, keys=columns.keys.numpy(), values=columns.values.numpy())
    return _native.Sparsity(
        first=np.ascontiguousarray(sparsity.first, np.int32),
        opening=np.ascontiguousarray(sparsity.opening, np.int32),
        dilation=sparsity.dilation,
        asking=asking,
        blocks=blocks,
        columns=native_columns,
    )


def _index(summaries: Summaries) -> _native.PageIndex:
    rule = summaries.rule
    native_rule = _native.SelectionRule(
        summary=_native.Summary[rule.summary],
        bits=rule.bits,
        page_tokens=summaries.keys.tokens,
        entry_tokens=rule.entry_tokens,
        top=rule.top,
    )
    return _native.PageIndex(
        rule=native_rule,
        pages=summaries.table,
        covered=summaries.covered,
        scratch=np.empty(summaries.scratch_bytes, np.uint8),
        kept_tokens=summaries.kept_tokens,
        kept_records=summaries.kept_records,
    )
