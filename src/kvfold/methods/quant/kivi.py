"""KIVI."""

from dataclasses import dataclass

from kvfold.methods.base import Paper
from kvfold.methods.quant.base import Format
from kvfold.paging.layout import CODE_BITS, MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat
from kvfold.utils.errors import RecipeError


@dataclass(frozen=True, kw_only=True)
class Kivi(Format):
    """Keys by channel and values by token, with no sinks.

    Of n tokens, the last `n mod residual` keys and the last `min(n, residual)` values are exact.
    """

    name = "kivi"
    papers = (
        Paper("KIVI", "2402.02750", "Liu et al.", "KIVI: A Tuning-Free Asymmetric 2bit Quantization for KV Cache"),
    )
    keys_always_by_channel = True

    bits: int = 2
    group: int = 32
    residual: int = 128

    def check(self) -> None:
        self.require("bits", self.bits in CODE_BITS, "2, 4 or 8")
        self.require("group", self.group in (16, 32, 64, 128), "16, 32, 64 or 128")
        self.require(
            "residual",
            0 < self.residual <= MAX_WINDOW_TOKENS and self.residual % self.group == 0,
            f"a multiple of group ({self.group}), from {self.group} to {MAX_WINDOW_TOKENS}",
        )

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        if head.value_width % self.group:
            fitting = [group for group in (16, 32, 64) if head.value_width % group == 0]
            remedy = f"kivi(group={fitting[-1]})" if fitting else "q4 or q2"
            raise RecipeError(
                f"kivi: group ({self.group}) must divide the model's head size ({head.value_width}). Use {remedy}."
            )
        key_dim, value_dim = head.padded_widths
        keys = PageFormat.columns(self.bits, self.group, key_dim)
        values = PageFormat.rows(self.bits, PAGE_TOKENS, value_dim, self.group)
        return Layout(keys, head.half_dtype, step=self.residual), Layout(values, head.half_dtype, recent=self.residual)
