"""Writes tokens into pages of any slabs with one launch. The codes are those of `paging/codec.py`."""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from kvfold.kernels.gpu.launching import launch
from kvfold.kernels.gpu.reading import HALF_MAX
from kvfold.kernels.gpu.shapes import Block, power_of_two
from kvfold.paging import codec
from kvfold.paging.addresses import addresses_of
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.layout import PageFormat
from kvfold.paging.pool import Pool

_NUMBERS_A_PROGRAM = 2048
_TINY, _FITTING_ROUNDS = tl.constexpr(codec.TINY), tl.constexpr(codec.FITTING_ROUNDS)


@triton.jit
def _saturated(numbers: Block) -> Block:
    return tl.clamp(numbers, -HALF_MAX, HALF_MAX, tl.PropagateNan.ALL)


@triton.jit
def _rounded(numbers: Block, max_code: tl.constexpr) -> Block:
    """Clamp and round half to even: a float32 sum as large as 2**23 has no fraction."""
    return tl.minimum(tl.maximum(numbers, 0.0), max_code) + 8388608.0 - 8388608.0


@triton.jit
def _fitted(
    numbers: Block, is_inside: Block, scales: Block, zeros: Block, max_code: tl.constexpr, size: tl.constexpr
) -> Block:
    mean = tl.sum(numbers, 1, keep_dims=True) / size
    centred = tl.where(is_inside, numbers - mean, 0.0)
    middle = (mean - zeros) / tl.maximum(scales, _TINY)
    for _ in range(_FITTING_ROUNDS):
        codes = tl.where(is_inside, _rounded(middle + centred / tl.maximum(scales, _TINY), max_code), 0.0)
        middle = tl.sum(codes, 1, keep_dims=True) / size
        codes = tl.where(is_inside, codes - middle, 0.0)
        spread = tl.maximum(tl.sum(codes * codes, 1, keep_dims=True), _TINY)
        scales = tl.sum(codes * centred, 1, keep_dims=True) / spread
    return scales, mean - scales * middle


@triton.jit(do_not_specialize=["count"])
def pack_rows(
    tokens: Block,
    pages: Block,
    token_rows: Block,
    count: Block,
    page: tl.constexpr,
    is_fitted: tl.constexpr,
    rows: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """A program quantises one group of several of the `count` rows. In a page of columns, a row is a channel."""
    height: tl.constexpr = page.width if page.by_channel else page.tokens
    length: tl.constexpr = page.tokens if page.by_channel else page.width
    max_code: tl.constexpr = (1 << page.bits) - 1
    row_ids, group = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None], tl.program_id(1)
    columns = tl.arange(0, padded)[None, :]
    is_real, is_inside = row_ids < count, columns < page.group
    if page.by_channel:
        address, row = tl.load(pages + row_ids // height, is_real, 0), row_ids % height
        places = (row_ids // height * length + columns) * height + row
    else:
        address, row = tl.load(pages + row_ids, is_real, 0), tl.load(token_rows + row_ids, is_real, 0)
        places = row_ids * length + group * page.group + columns
    numbers = _saturated(tl.load(tokens + places, is_real & is_inside, 0.0).to(tl.float32))
    zeros = tl.min(tl.where(is_inside, numbers, HALF_MAX), 1, keep_dims=True)
    highest = tl.max(tl.where(is_inside, numbers, -HALF_MAX), 1, keep_dims=True)
    scales = tl.div_rn(highest - zeros, tl.full((rows, 1), max_code, tl.float32))
    if is_fitted:
        scales, zeros = _fitted(numbers, is_inside, scales, zeros, max_code, page.group)
    scales, zeros = _saturated(scales).to(tl.float16), _saturated(zeros).to(tl.float16)
    steps = tl.broadcast_to(tl.where(scales > 0, scales.to(tl.float32), 1.0), (rows, padded))
    codes = _rounded(tl.div_rn(numbers - zeros.to(tl.float32), steps), max_code).to(tl.int32)
    planes = (codes << columns % 16 // page.bits * page.bits).reshape(rows, padded // 16, 16 // page.bits, page.bits)
    words = tl.sum(planes, 2).reshape(rows, padded * page.bits // 16).to(tl.int16)

    groups: tl.constexpr = length // page.group
    group_words: tl.constexpr = page.group * page.bits // 16
    header, word = address.to(tl.pointer_type(tl.float16)), tl.arange(0, padded * page.bits // 16)[None, :]
    tl.store(header + group * height + row, scales, is_real)
    tl.store(header + (groups + group) * height + row, zeros, is_real)
    places = 2 * (groups * height + (row // 2 * groups + group) * group_words + word) + row % 2
    tl.store(address.to(tl.pointer_type(tl.int16)) + places, words, is_real & (word < group_words))


@triton.jit(do_not_specialize=["count"])
def copy_rows(
    tokens: Block,
    pages: Block,
    token_rows: Block,
    count: Block,
    width: tl.constexpr,
    rows: tl.constexpr,
    step: tl.constexpr,
) -> None:
    row_ids = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    columns = tl.program_id(1) * step + tl.arange(0, step)[None, :]
    page = tl.load(pages + row_ids, row_ids < count, 0).to(tl.pointer_type(tokens.dtype.element_ty))
    places, is_inside = (
        tl.load(token_rows + row_ids, row_ids < count, 0) * width + columns,
        (row_ids < count) & (columns < width),
    )
    tl.store(page + places, tl.load(tokens + row_ids * width + columns, is_inside), is_inside)


def write(pool: Pool, page: PageFormat, pages: Indices, rows: Indices, tokens: Tensor, is_fitted: bool) -> None:
    if not len(pages):
        return
    device, padded = pool.device, power_of_two(page.group or min(page.width, _NUMBERS_A_PROGRAM))
    at_once = _NUMBERS_A_PROGRAM // padded
    if page.by_channel:
        pages, token_rows, count = pages[:: page.tokens], None, len(pages) // page.tokens * page.width
    else:
        token_rows, count = on_device(rows.astype(np.int32), device), len(pages)
    arguments = tokens.contiguous(), addresses_of(pool, pages), token_rows, count
    if page.is_packed:
        grid = -(-count // at_once), page.shape[1] // page.group
        launch(pack_rows, device, grid, *arguments, page, is_fitted, at_once, padded, warps=4, stages=1)
    else:
        assert str(tokens.dtype) == f"torch.{page.kind}"
        grid = -(-count // at_once), -(-page.width // padded)
        launch(copy_rows, device, grid, *arguments, page.width, at_once, padded, warps=4, stages=1)
