"""Lossless offloading, and its near-storage form after INF2 (arXiv 2502.09921)."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.methods.quant import F16, Exact, Format
from kvfold.paging.layout import HeadShape, Layouts
from kvfold.utils.errors import InputError, RecipeError
from kvfold.utils.sizes import exact_size, parse_size

_DEFAULT_RESIDENT = 32 << 20
_DEFAULT_DELAY = 16


@dataclass(frozen=True, kw_only=True)
class Offload(Method):
    """Keeps what fits in `resident` bytes, and attends to the rest from the next tier."""

    name = "offload"
    axis = "placement"

    resident: int | str | None = None
    """A size. By default 32 MiB, or with `near` only what waits to be written."""
    near: bool = False
    """Worker processes, one for each spill directory, own the files and attend to them."""
    delay: int = _DEFAULT_DELAY
    """With `near`, exact tokens are written this many at a time."""
    xcache: float | bool = 0.0
    """With `near`, the share of the layers that store their input instead of keys and values. True is a half."""

    def check(self) -> None:
        if self.resident not in (None, 0):
            try:
                object.__setattr__(self, "resident", parse_size(self.resident, "offload: resident"))
            except InputError as error:
                raise RecipeError(str(error)) from None
        if self.resident == (0 if self.near else _DEFAULT_RESIDENT):
            object.__setattr__(self, "resident", None)
        object.__setattr__(self, "xcache", 0.5 if self.xcache is True else float(self.xcache))
        self._require("xcache", 0 <= self.xcache <= 1, "a share from 0 to 1")
        self._require("delay", self.delay in (16, 32, 64, 128), "16, 32, 64 or 128")
        if not self.near and (self.xcache or self.delay != _DEFAULT_DELAY):
            raise RecipeError("offload: xcache and delay need near=true.")

    def check_beside(self, stored_as: Format, scorer: Method | None, attention: Method | None) -> None:
        if self.near and (reader := scorer or attention):
            raise RecipeError(
                f"{reader.name} reads the stored keys, which offload(near=true) leaves with its workers. "
                "Use offload without near."
            )
        if self.xcache and not isinstance(stored_as, Exact | F16):
            raise RecipeError(f"offload: xcache stores plain numbers, so it goes with exact or f16, not {stored_as}.")

    @property
    def resident_bytes(self) -> int:
        if self.resident is None:
            return 0 if self.near else _DEFAULT_RESIDENT
        return int(self.resident)

    def adapt(self, layouts: Layouts, head: HeadShape) -> Layouts:
        keys, values = layouts
        if self.near and not keys.body.is_packed:
            return keys.in_pages_of(self.delay), values.in_pages_of(self.delay)
        return layouts

    def _text(self, option: str) -> str:
        return exact_size(self.resident_bytes) if option == "resident" else super()._text(option)
