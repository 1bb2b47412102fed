"""A plain 16-bit cache."""

from dataclasses import dataclass

from kvfold.methods.quant.base import Format
from kvfold.paging.layout import PAGE_TOKENS, HeadShape, Layout, PageFormat


@dataclass(frozen=True, kw_only=True)
class F16(Format):
    """Keys and values in 16 bits: bfloat16 for a bfloat16 model, and otherwise float16."""

    name = "f16"

    def layouts(self, head: HeadShape, *, movable: bool = False) -> tuple[Layout, Layout]:
        keys, values = (Layout(PageFormat.plain(head.half_dtype, PAGE_TOKENS, width)) for width in head.padded_widths)
        return keys, values
