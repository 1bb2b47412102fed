"""The base of the formats whose pages are coded whole. Their encoders are in `coders/`."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvfold.formats.base import Format
from kvfold.formats.quantized import Q4
from kvfold.pages.layout import MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat


@dataclass(frozen=True, kw_only=True)
class Coded(Format):
    page_tokens: ClassVar[int] = PAGE_TOKENS
    is_blockwise: ClassVar[bool] = False
    """Whether a page depends on the others that were packed in the same pass."""

    sinks: int = 0
    recent: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("sinks", "recent"):
            self._require(option, 0 <= getattr(self, option) <= MAX_WINDOW_TOKENS, f"from 0 to {MAX_WINDOW_TOKENS}")

    @abstractmethod
    def _mean_bits(self, width: int) -> float:
        """About what a number takes, for estimates that have no model at hand."""

    def _around(self, body: PageFormat, head: HeadShape) -> Layout:
        return Layout(body, head.half_dtype, self.sinks, self.recent, step=body.tokens)

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        """Only an estimate. The real pages depend on all of a layer's heads, and on calibration."""
        keys, values = (
            self._around(
                PageFormat.coded(self.page_tokens, own, int(self.page_tokens * own * self._mean_bits(own) / 8)), head
            )
            for own in head.padded_widths
        )
        return keys, values

    def _other_layouts(self, head: HeadShape) -> Layouts:
        """For the layers that it leaves alone, such as sliding ones."""
        return Q4().layouts(head)
