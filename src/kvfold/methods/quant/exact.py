"""Lossless storage."""

from dataclasses import dataclass

from kvfold.methods.quant.base import Format
from kvfold.paging.layout import PAGE_TOKENS, HeadShape, Layout, PageFormat


@dataclass(frozen=True, kw_only=True)
class Exact(Format):
    """Keys and values as the model made them, in its own dtype."""

    name = "exact"

    def layouts(self, head: HeadShape, *, movable: bool = False) -> tuple[Layout, Layout]:
        keys, values = (Layout(PageFormat.plain(head.dtype, PAGE_TOKENS, width)) for width in head.padded_widths)
        return keys, values
