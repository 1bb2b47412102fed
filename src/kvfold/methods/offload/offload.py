"""Lossless offloading, and INF2's near-storage attention and X-cache."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from kvfold.methods.attention.base import AttentionMethod
from kvfold.methods.base import Method, Paper
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.offload.base import Placement
from kvfold.methods.quant.base import Format
from kvfold.paging.layout import HeadShape, Layouts
from kvfold.utils.errors import InputError, RecipeError
from kvfold.utils.sizes import exact_size, parse_size

if TYPE_CHECKING:
    from kvfold.methods.context import ModelContext
    from kvfold.models.inputs import Projection

_DEFAULT_RESIDENT = 32 << 20
_DEFAULT_DELAY = 16


@dataclass(frozen=True, kw_only=True)
class Offload(Placement):
    """Keeps what fits in `resident` bytes, and attends to the rest from the next tier."""

    name = "offload"
    papers = (
        Paper(
            "INF2",
            "2502.09921",
            "Jang et al.",
            "INF2: High-Throughput Generative Inference of Large Language Models using Near-Storage Processing",
            recipe="offload(near=true)",
        ),
    )
    is_lossless = True
    is_transparent = True

    resident: int | str | None = None
    """A size. By default 32 MiB, or with `near` only what waits to be written."""
    near: bool = False
    """Worker processes, one for each spill directory, hold the files and attend to them."""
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
        self.require("xcache", 0 <= self.xcache <= 1, "a share from 0 to 1")
        self.require("delay", self.delay in (16, 32, 64, 128), "16, 32, 64 or 128")
        if not self.near and (self.xcache or self.delay != _DEFAULT_DELAY):
            raise RecipeError("offload: xcache and delay need near=true.")

    def _option_string(self, option: str) -> str:
        return exact_size(self.resident_bytes) if option == "resident" else super()._option_string(option)

    def conflict(self, other: Method) -> str | None:
        if self.near and (isinstance(other, Scorer) or other.selection):
            return f"{other.name} reads the stored keys, which near=true leaves with workers. Use offload without near"
        if self.near and isinstance(other, AttentionMethod):
            return "with near=true, workers read all of their pages. Use offload without near"
        if self.xcache and isinstance(other, Format) and not other.is_lossless:
            return f"xcache stores plain numbers, so it goes with exact or f16, not {other}"
        if self.xcache and other.changes_basis:
            return f"xcache stores no keys or values for {other.name} to change"
        return None

    @property
    def mla_conflict(self) -> str | None:
        return "with near=true has workers that cannot read a latent" if self.near else None

    def check_sizable(self) -> None:
        if self.xcache:
            raise RecipeError("offload: the size of an xcache does not follow from a configuration.")

    @property
    def resident_bytes(self) -> int:
        if self.resident is None:
            return 0 if self.near else _DEFAULT_RESIDENT
        return int(self.resident)

    @property
    def uses_workers(self) -> bool:
        return self.near

    def within(self, resident_bytes: int) -> Self:
        return dataclasses.replace(self, resident=min(self.resident_bytes, resident_bytes))

    def adapt(self, layouts: Layouts, head: HeadShape) -> Layouts:
        keys, values = layouts
        if self.near and not keys.body.is_packed:
            return keys.in_pages_of(self.delay), values.in_pages_of(self.delay)
        return layouts

    def input_projections(self, model: ModelContext) -> dict[int, Projection]:
        """Choose the share `xcache` of the layers, evenly spaced."""
        from kvfold.models.inputs import find_projections

        if not (share := self.xcache):
            return {}
        shapes = model.spec.layers
        chosen = [
            layer for index, layer in enumerate(shapes) if math.ceil((index + 1) * share) > math.ceil(index * share)
        ]
        projections = find_projections(model.module, chosen)
        for layer, projection in projections.items():
            kv_size = shapes[layer].kv_heads * (shapes[layer].head.key_width + shapes[layer].head.value_width)
            if projection.width >= kv_size:
                raise RecipeError(
                    f"offload: xcache would save nothing, as a token's input to attention has {projection.width} "
                    f"numbers and its keys and values {kv_size}. It suits models without grouped queries, such as "
                    "GPT-2."
                )
        return projections
