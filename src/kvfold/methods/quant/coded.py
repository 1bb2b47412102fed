"""The base of the formats whose pages are coded whole. Their encoders are in `coders/`."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvfold.methods.quant.base import Format
from kvfold.methods.quant.quantized import Q4
from kvfold.paging.layout import MAX_WINDOW_TOKENS, PAGE_TOKENS, HeadShape, Layout, Layouts, PageFormat

_USUAL_HEADS = 8


@dataclass(frozen=True, kw_only=True)
class CodedFormat(Format):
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
    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        """What a token takes in one side of a layer, for estimates that have no model at hand."""

    def header_bytes(self, heads: int, width: int, *, are_keys: bool) -> int:
        """The same for what the pages of one pass share."""
        return 0

    def _mean_token_bytes(self, width: int, *, are_keys: bool) -> float:
        """For one head of a usual model."""
        return self.token_bytes(_USUAL_HEADS, width, are_keys=are_keys) / _USUAL_HEADS

    def around(self, body: PageFormat, head: HeadShape) -> Layout:
        return Layout(body, head.half_dtype, self.sinks, self.recent, step=body.tokens)

    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        """Only an estimate. The real pages depend on all of a layer's heads, and on calibration."""

        def side(width: int, *, are_keys: bool) -> Layout:
            size = int(self.page_tokens * self._mean_token_bytes(width, are_keys=are_keys))
            return self.around(PageFormat.coded(self.page_tokens, width, size), head)

        return side(head.padded_widths[0], are_keys=True), side(head.padded_widths[1], are_keys=False)

    def other_layouts(self, head: HeadShape) -> Layouts:
        """For the layers that it leaves alone, such as sliding ones."""
        return Q4().layouts(head)
