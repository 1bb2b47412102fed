"""Chooses block sizes and starts kernels. The sizes are the largest that compile without spilling registers."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from kvfold.kernels.gpu.shapes import Side, power_of_two
from kvfold.paging.addresses import Mirror

FEW_QUERIES = 16
LARGEST_TILE = 64

_WARPS_AT_ONCE = 8  # on a multiprocessor, which is what its registers allow
_MOST_REGISTERS = 255  # left to itself, the assembler spills a few to reach a round number
_INTERPRETED_PROCESSORS = 2


@dataclass(frozen=True)
class Blocks:
    queries: int
    tile: int
    warps: int
    stages: int


# For float32 in more than 256 channels. Larger blocks exceed the 99 KiB of shared memory that many cards have.
_WIDE_ROW, _SMALLEST = 2048, Blocks(8, 16, 4, 1)


def side_of(mirror: Mirror) -> Side:
    return Side.of(mirror.layout, mirror.offloaded_slabs[0].block if mirror.offloaded_slabs else None)


def _row_bytes(keys: Side, values: Side, dtype: Any) -> int:
    """Return the bytes of one token in registers. Float32 is multiplied in three parts."""
    return max(keys.padded, values.padded) * (8 if dtype == tl.float32 else 2)


def _tokens(room: int, token_bytes: int, most: int = LARGEST_TILE) -> int:
    return max(min(room // token_bytes, most), 16)


def _for_many(row: int, tile: int, stages: int, is_framed: bool = False) -> Blocks:
    """Return block sizes for a prefill.

    Warps share out the queries only if there are as many queries as channels. A frame needs the queries in float32.
    """
    if row <= 256 and not is_framed:
        return Blocks(128, tile, 8, stages)
    return Blocks(_tokens(16384, row), tile, 4, stages)


@functools.cache
def for_pages(keys: Side, values: Side, queries: int) -> Blocks:
    """Return block sizes for body pages. A load waits for the table's, so two tiles in flight take five stages."""
    row, page = _row_bytes(keys, values, keys.dtype), min(keys.tokens, values.tokens, LARGEST_TILE)
    if row > _WIDE_ROW:
        return _SMALLEST
    if queries > FEW_QUERIES:
        return _for_many(row, _tokens(8192 if keys.bits else 16384, row, page), 1 if keys.bits else 3, keys.is_framed)
    queries = max(queries, 8)
    if not keys.bits:
        return Blocks(queries, _tokens(16384, row, page), 4, 5)
    if row * queries > 4096:
        return Blocks(queries, 16, 8, 1)
    # One warp has no other to wait for, and unpacks in its registers. A pipeline would load words one by one.
    is_light = row * queries < 2048 and max(keys.bits, values.bits) <= 4 and keys.by_channel
    return Blocks(queries, _tokens(16384 if is_light else 8192, row, page), 1, 1)


@functools.cache
def for_rows(keys: Side, values: Side, dtype: Any, queries: int) -> Blocks:
    """Return block sizes for tokens that are gathered, or new."""
    row = _row_bytes(keys, values, dtype)
    if row > _WIDE_ROW:
        return _SMALLEST
    if queries > FEW_QUERIES:
        return _for_many(row, _tokens(16384, row), 2)
    return Blocks(max(queries, 8), _tokens(8192, row, 32), 4 if row <= 512 else 8, 1)


def size_class(queries: int) -> int:
    """Round a number of queries up to one of a few sizes, so that few kernels are compiled."""
    return power_of_two(queries) if queries <= FEW_QUERIES else 2 * FEW_QUERIES


@functools.cache
def warps_at_once(device: torch.device) -> int:
    is_real = device.type == "cuda"
    return _WARPS_AT_ONCE * (
        torch.cuda.get_device_properties(device).multi_processor_count if is_real else _INTERPRETED_PROCESSORS
    )


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, warps: int, stages: int) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[grid](*arguments, num_warps=warps, num_stages=stages, maxnreg=_MOST_REGISTERS, enable_fp_fusion=True)
