"""kvfold's quantised formats: keys by channel, values by token, sinks and recent tokens exact."""

from dataclasses import dataclass
from typing import ClassVar

from kvfold.methods.quant.base import Format
from kvfold.paging.layout import CODE_BITS, MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat


@dataclass(frozen=True, kw_only=True)
class _Quantized(Format):
    group: ClassVar[int] = 64

    key_bits: int
    value_bits: int
    sinks: int = 4
    """The first tokens, which draw much of the attention, stay in 16 bits."""
    recent: int = 32
    """At least this many of the last tokens stay in 16 bits."""

    def check(self) -> None:
        for option in ("key_bits", "value_bits"):
            self.require(option, getattr(self, option) in CODE_BITS, "2, 4 or 8")
        for option in ("sinks", "recent"):
            self.require(option, 0 <= getattr(self, option) <= MAX_WINDOW_TOKENS, f"from 0 to {MAX_WINDOW_TOKENS}")

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        key_dim, value_dim = head.padded_widths
        if movable:
            # Rows need not wait for a whole group, and a smaller residual buffer leaves a budget more room.
            keys, step = self._rows(self.key_bits, key_dim), 16
        else:
            keys, step = PageFormat.columns(self.key_bits, self.group, key_dim), self.group
        values = self._rows(self.value_bits, value_dim)
        return (
            Layout(
                keys, head.half_dtype, self.sinks, self.recent, step=step, framed=movable, fitted=self.key_bits == 2
            ),
            Layout(values, head.half_dtype, self.sinks, self.recent, step=step, fitted=self.value_bits == 2),
        )

    def _rows(self, bits: int, head_dim: int) -> PageFormat:
        return PageFormat.rows(bits, PAGE_TOKENS, head_dim, self.group if head_dim % self.group == 0 else head_dim)


@dataclass(frozen=True, kw_only=True)
class Q8(_Quantized):
    """8-bit codes in groups of 64: 8.5 bits a number."""

    name = "q8"

    key_bits: int = 8
    value_bits: int = 8


@dataclass(frozen=True, kw_only=True)
class Q4(_Quantized):
    """4-bit codes in groups of 64: 4.5 bits a number."""

    name = "q4"

    key_bits: int = 4
    value_bits: int = 4


@dataclass(frozen=True, kw_only=True)
class Q2(_Quantized):
    """2-bit codes in groups of 32: 3 bits a number."""

    name = "q2"
    group = 32

    key_bits: int = 2
    value_bits: int = 2
