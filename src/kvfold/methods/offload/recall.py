"""`recall`: a small index of the keys stays in memory, and each decode step fetches the tokens that it points to."""

import dataclasses
from dataclasses import dataclass

from kvfold.methods.base import Method, Paper
from kvfold.methods.offload.base import Placement
from kvfold.methods.quant.base import Format
from kvfold.paging.layout import MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat, Selection

_MOST_FETCHED = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Recall(Placement):
    """Moves the tokens to the next tier, and forgets none."""

    name = "recall"
    papers = (
        Paper(
            "FIER",
            "2508.08256",
            "Wang et al.",
            "FIER: Fine-Grained and Efficient KV Cache Retrieval for Long-context LLM Inference",
        ),
    )
    fetches_tokens = True
    needs_keys_by_token = True

    top: int = 256
    """Tokens that each KV head fetches in a decode step."""
    bits: int = 1
    """Of the index, for each channel of a key."""
    sinks: int = 4
    recent: int = 32
    """The first and at least this many of the last tokens stay in memory, and are always read."""
    reuse: bool = False
    """Keeps the fetched tokens in memory, so that the next step reads only those that are new."""

    def check(self) -> None:
        self.require("top", 1 <= self.top <= _MOST_FETCHED, f"from 1 to {_MOST_FETCHED}")
        self.require("bits", self.bits in (1, 2), "1 or 2")
        for option in ("sinks", "recent"):
            self.require(option, 0 <= getattr(self, option) <= MAX_WINDOW_TOKENS, f"from 0 to {MAX_WINDOW_TOKENS}")

    def conflict(self, other: Method) -> str | None:
        if other.selection:
            return f"both choose what a query reads. Use one, or {other.name}+offload"
        if self.reuse and isinstance(other, Format) and other.keys_always_by_channel:
            return f"reuse=true keeps single tokens, and {other.name} stores keys in groups. Use q4 or q2"
        return None

    @property
    def selection(self) -> Selection:
        return Selection("sketch", self.top, bits=self.bits, recent=self.recent, reuse=self.reuse)

    def adapt(self, layouts: Layouts, head: HeadShape) -> Layouts:
        def adapted(layout: Layout) -> Layout:
            if not layout.body.is_packed:
                body = PageFormat.plain(head.half_dtype, PAGE_TOKENS, layout.body.width)
                return Layout(body, head.half_dtype, self.sinks, self.recent, step=PAGE_TOKENS)
            return dataclasses.replace(layout, sinks=max(layout.sinks, self.sinks))

        return adapted(layouts[0]), adapted(layouts[1])
