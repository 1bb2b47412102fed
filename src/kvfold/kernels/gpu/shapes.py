"""What a kernel is compiled for. Triton's blocks have sides that are powers of two, so widths are padded and masked."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import triton.language as tl

from kvfold.paging.layout import Layout
from kvfold.paging.offload_segment import Block as OffloadedBlock

Block: TypeAlias = tl.tensor
"""A value inside a kernel: a scalar, a pointer, a block of either, or a tuple of those."""


def power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def triton_dtype(dtype: torch.dtype | str) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


class Strided(NamedTuple):
    """A tensor of [rows, heads, tokens, head_dim]."""

    data: Any
    row: int
    head: int
    token: int


def strided(tensor: torch.Tensor) -> Strided:
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return Strided(tensor, *tensor.stride()[:3])


@dataclass(frozen=True)
class Side:
    """The format of the key pages, or of the value pages, as compile-time constants."""

    bits: int
    """0 for unquantised pages."""
    by_channel: bool
    tokens: int
    width: int
    padded: int
    groups: int
    """The quantisation groups of a row."""
    padded_groups: int
    dtype: Any
    """The dtype that a page is dequantised to."""
    residual_dtype: Any
    """None if there is no residual buffer."""
    is_framed: bool
    nbytes: int
    record: int
    """If offloaded pages are laid out by token, the bytes from one token to the next. Otherwise 0."""

    @staticmethod
    @functools.cache
    def of(layout: Layout, offloaded: OffloadedBlock | None = None) -> "Side":
        body = layout.body
        groups = body.shape[1] // body.group if body.is_packed else 1
        return Side(
            body.bits * body.is_packed,
            body.by_channel,
            body.tokens,
            body.width,
            power_of_two(body.width),
            groups,
            power_of_two(groups),
            tl.float16 if body.is_packed else triton_dtype(body.kind),
            triton_dtype(layout.exact_dtype) if layout.residual else None,
            layout.framed,
            body.nbytes,
            offloaded.token_bytes if offloaded and offloaded.by_token else 0,
        )


@dataclass(frozen=True)
class Shape:
    """The compile-time constants of one attention kernel."""

    keys: Side
    values: Side
    kv_heads: int
    group: int
    is_latent: bool
    window: int
    has_gaps: bool
    softcap: float
    dtype: Any
    """The dtype of the matrix products' operands."""
    queries: int
    """The rows of a program: its tokens times the query heads of a group."""
    tile: int
    """How many keys a program takes at a time."""
