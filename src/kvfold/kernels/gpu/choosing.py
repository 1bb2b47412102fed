"""Scans the summaries of `recall` and `quest`, and chooses the tokens that a decode step reads, all on the device."""

from typing import Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvfold.kernels.gpu.launching import launch
from kvfold.kernels.gpu.reading import half_codes, half_numbers, only_if, pointer
from kvfold.kernels.gpu.shapes import Block, Strided, power_of_two
from kvfold.kernels.gpu.softmax import JOB, KV_HEAD, NEVER, ROW, START, capped, load_rows, product, scores_of
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import SKETCH_BLOCK
from kvfold.paging.metadata import AttentionMetadata
from kvfold.paging.page_table import BODY

_TABLE, _ORIGIN, _BEGIN, _END, _SCAN = map(tl.constexpr, range(5))
"""A job's scan: where its summaries are listed, the first token that they cover, and the tokens to choose among."""
_PAGES_A_PROGRAM = 8
_BOXES_A_PROGRAM = 32


@triton.jit
def _group_rows(queries: Block, job: Block, unasked: Block, is_real: Block, group: tl.constexpr) -> Block:
    heads = tl.load(job + KV_HEAD) * group + tl.arange(0, is_real.shape[0])
    row, token = tl.load(job + ROW).to(tl.int64), (tl.load(job + START) - unasked).to(tl.int64)
    rows = queries.data + row * queries.row + token * queries.token + heads.to(tl.int64) * queries.head
    return rows[:, None], only_if(token >= 0, is_real)


@triton.jit
def _store_scores(
    scores: Block, output: Block, entries: Block, count: Block, is_chosen_from: Block, group: tl.constexpr
) -> None:
    members = tl.arange(0, scores.shape[0])[:, None]
    places = (tl.program_id(0).to(tl.int64) * group + members) * count + entries
    tl.store(output + places, tl.where(is_chosen_from, scores, NEVER), (members < group) & (entries < count))


@triton.jit(do_not_specialize=["unasked", "count"])
def scan_sketches(
    queries: Block,
    jobs: Block,
    scans: Block,
    table: Block,
    output: Block,
    scale: Block,
    unasked: Block,
    count: Block,
    group: tl.constexpr,
    members: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    tokens: tl.constexpr,
    bits: tl.constexpr,
    softcap: tl.constexpr,
    pages: tl.constexpr,
) -> None:
    """Write approximate scores to `output` [jobs, group, count]. A program takes several `pages`."""
    job, scan = jobs + tl.program_id(0) * JOB, scans + tl.program_id(0) * _SCAN
    begin, end = tl.load(scan + _BEGIN) - tl.load(scan + _ORIGIN), tl.load(scan + _END) - tl.load(scan + _ORIGIN)
    stored: tl.constexpr = (width + 31) // 32 * 32
    planes: tl.constexpr = 16 // bits
    # A word's codes come out by its half and then by plane, and the queries follow that order.
    places = tl.arange(0, padded)
    plane, half = places % planes, places // planes % 2
    channels = places - places % (2 * planes) + plane % (planes // 2) * 4 + half * 2 + plane // (planes // 2)
    rows, is_real = _group_rows(queries, job, unasked, only_if(begin < end, tl.arange(0, members) < group), group)
    vectors = load_rows(rows, is_real, channels, width, tl.float16)
    word_rows, page_tokens = tl.arange(0, padded * bits // 32)[:, None], tl.arange(0, tokens)
    for page in range(tl.program_id(1) * pages, tl.minimum((tl.program_id(1) + 1) * pages, count // tokens)):
        is_read = page * tokens < end
        address = tl.load(table + tl.load(scan + _TABLE) + page, is_read, 0)
        header, is_inside = pointer(address, tl.float16) + channels, only_if(is_read, channels < stored)
        steps, bases = tl.load(header, is_inside, 0.0), tl.load(header + stored, is_inside, 0.0)
        is_inside = only_if(is_read, word_rows < stored * bits // 32)
        words = tl.load(pointer(address, tl.int32) + stored + word_rows * tokens + page_tokens, is_inside, 0)
        halved = half_numbers(half_codes(words, bits).reshape(padded, tokens), steps[:, None], bases[:, None])
        scores = capped(scores_of(vectors, halved) * (2 * scale), softcap)
        entries = page * tokens + page_tokens
        _store_scores(scores, output, entries, count, (entries >= begin) & (entries < end), group)


@triton.jit(do_not_specialize=["unasked", "count"])
def scan_boxes(
    queries: Block,
    jobs: Block,
    scans: Block,
    table: Block,
    output: Block,
    scale: Block,
    unasked: Block,
    count: Block,
    group: tl.constexpr,
    members: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    tokens: tl.constexpr,
    entry_tokens: tl.constexpr,
    boxes: tl.constexpr,
) -> None:
    """Write upper bounds on the scores to `output` [jobs, group, count]."""
    job, scan = jobs + tl.program_id(0) * JOB, scans + tl.program_id(0) * _SCAN
    begin, end = tl.load(scan + _BEGIN) - tl.load(scan + _ORIGIN), tl.load(scan + _END) - tl.load(scan + _ORIGIN)
    entries, channels = tl.program_id(1) * boxes + tl.arange(0, boxes), tl.arange(0, padded)
    rows, is_real = _group_rows(queries, job, unasked, only_if(begin < end, tl.arange(0, members) < group), group)
    vectors = load_rows(rows, is_real, channels, width, tl.float16)
    is_read, boxes_per_page = (
        (entries >= begin // entry_tokens) & (entries * entry_tokens < end),
        tokens // entry_tokens,
    )
    pages = tl.load(table + tl.load(scan + _TABLE) + entries // boxes_per_page, is_read, 0)
    corners = pointer(pages + entries % boxes_per_page * (4 * width), tl.float16)[:, None]
    least = load_rows(corners, is_read, channels, width, tl.float16)
    most = load_rows(corners + width, is_read, channels, width, tl.float16)
    zeros = tl.zeros_like(vectors)
    scores = product(tl.minimum(vectors, zeros), least.T, scores_of(tl.maximum(vectors, zeros), most.T))
    _store_scores(scores * scale, output, entries, count, is_read, group)


class Chooser:
    """Selects the tokens that each head reads in a decode step. `heads` is [layers, jobs]."""

    def __init__(self, metadata: AttentionMetadata, heads: Indices, begins: Indices, ends: Indices) -> None:
        assert metadata.summaries is not None
        self._metadata, self._summaries, self._rule = metadata, metadata.summaries, metadata.summaries.rule
        self.ends = ends
        """For each head, the end of the tokens that it chooses among, or 0."""
        self.count = self._rule.top * self._rule.entry_tokens
        origins, device = self._summaries.covered[:, 0], metadata.keys.pool.device
        listed = np.arange(len(ends)) * (BODY + self._summaries.table.shape[1]) + BODY
        scans = np.stack([listed, origins * (ends > 0), begins, ends], axis=1)[heads].astype(np.int32)
        self._entries = ((scans[..., 3] - scans[..., 1]).max(1) // self._rule.entry_tokens).tolist()
        self._scans, self._table = on_device(scans, device), self._summaries.mirror.addresses
        self._within_entry = torch.arange(self._rule.entry_tokens, dtype=torch.int32, device=device)

    @classmethod
    def of(cls, metadata: AttentionMetadata, heads: Indices) -> Self | None:
        if not (summaries := metadata.summaries):
            return None
        if metadata.first_visible is not None:
            visible = metadata.first_visible[:, 0]
        else:
            visible = np.maximum(metadata.keys.lengths + 1 - metadata.window, 0) * bool(metadata.window)
        origins, pages, _ = summaries.covered.T
        begins, ends = np.maximum(origins, visible), origins + pages * summaries.keys.tokens
        is_decoding = np.repeat(metadata.sequences[:, 2] == 1, metadata.layers * metadata.kv_heads)
        chooses = is_decoding & (ends - begins > summaries.rule.top * summaries.rule.entry_tokens)
        return cls(metadata, heads, begins * chooses, ends * chooses) if chooses.any() else None

    def chooses(self, layer: int) -> bool:
        return bool(self._entries[layer])

    def choose(
        self, layer: int, queries: Strided, jobs: Tensor, sums: Tensor, scale: float, softcap: float, unasked: int
    ) -> Tensor:
        """Return int32 [jobs, count], padded with -1. `sums` are the slots' log-sum-exps over all other tokens."""
        rule, page, scans, count = self._rule, self._summaries.keys, self._scans[layer], self._entries[layer]
        group = sums.shape[-1] // self._metadata.kv_heads
        scores = sums.new_empty(len(jobs), group, count)
        arguments = queries, jobs, scans, self._table, scores, float(scale), unasked, count
        sizes = group, max(power_of_two(group), 8), page.width, power_of_two(max(page.width, SKETCH_BLOCK)), page.tokens
        if rule.summary == "boxes":
            grid, box_sizes = (len(jobs), -(-count // _BOXES_A_PROGRAM)), (rule.entry_tokens, _BOXES_A_PROGRAM)
            launch(scan_boxes, sums.device, grid, *arguments, *sizes, *box_sizes, warps=4, stages=1)
            # Every query head's best has rank 0, and of those the newest go first.
            entries = (scores - scores.amax(2, keepdim=True)).amax(1).argsort(stable=True)[:, -rule.top :]
        else:
            grid = len(jobs), -(-count // (page.tokens * _PAGES_A_PROGRAM))
            launch(
                scan_sketches,
                sums.device,
                grid,
                *arguments,
                *sizes,
                rule.bits,
                softcap,
                _PAGES_A_PROGRAM,
                warps=4,
                stages=2,
            )
            rows, starts, _, kv_heads = jobs[:, :4].unbind(1)
            asking = (starts - unasked).clamp(0, sums.shape[2] - 1)
            others = sums.logsumexp(0).unflatten(2, (-1, group))[rows, asking, kv_heads]
            ranks = (scores - torch.logaddexp(scores.logsumexp(2), others).unsqueeze(2)).logsumexp(1)
            entries = ranks.topk(rule.top, sorted=False).indices
        _, origins, begins, ends = scans.unsqueeze(2).unbind(1)
        tokens = origins + (entries.int().unsqueeze(2) * rule.entry_tokens + self._within_entry).flatten(1)
        return torch.where((tokens >= begins) & (tokens < ends), tokens, -1)
