"""The formats that store plain numbers."""

from dataclasses import dataclass

from kvfold.methods.quant.base import Format
from kvfold.paging.layout import PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat


@dataclass(frozen=True, kw_only=True)
class Exact(Format):
    """Keys and values as the model made them, in its dtype."""

    name = "exact"
    is_lossless = True

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        return _plain_layouts(head, head.dtype)


@dataclass(frozen=True, kw_only=True)
class F16(Format):
    """Keys and values in 16 bits: bfloat16 for a bfloat16 model, and otherwise float16."""

    name = "f16"
    is_lossless = True

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        return _plain_layouts(head, head.half_dtype)


def _plain_layouts(head: HeadShape, dtype: str) -> Layouts:
    keys, values = (Layout(PageFormat.plain(dtype, PAGE_TOKENS, head_dim)) for head_dim in head.padded_widths)
    return keys, values
