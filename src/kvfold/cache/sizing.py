"""What `Stats` would say of one sequence, without a model. The tests hold it to the real caches.

The schedulers' `Footprint` is a smooth form of it, which can be summed over a reply and leaves out the small parts.
"""

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvfold.methods.base import ModelTraits
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.recipe import Recipe
from kvfold.models.anatomy import Attention, Layer
from kvfold.paging.layout import PAGE_TOKENS, POSITIONS, Layout, Layouts, fetch_buffer_bytes

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

_TABLE_BYTES = 40  # of a head, before its body pages
_ENTRY_BYTES = 4
_COUNTER_BYTES = 8
_SPILLER_BYTES = 12
_PAGES_BETWEEN_CUTS = 2


@dataclass(frozen=True)
class Size:
    bytes: int
    offloaded_bytes: int = 0


@dataclass(frozen=True)
class Sizer:
    layers: list[Layer]
    dtype: str

    @property
    def caching(self) -> list[tuple[int, Attention]]:
        every = enumerate(layer.attention for layer in self.layers)
        return [(index, own) for index, own in every if own and not own.is_shared]

    @property
    def state_bytes(self) -> int:
        """Of the recurrent layers, whatever the length."""
        states = (layer.recurrence for layer in self.layers if layer.recurrence)
        return sum(own.convolved * ITEM_BYTES[self.dtype] + 4 * own.state for own in states)

    def token_bytes_16bit(self) -> int:
        return sum(_token_bytes(own) for _, own in self.caching)

    def bytes_16bit(self, tokens: int) -> int:
        kept = ((own, min(tokens, own.window - 1) if own.window else tokens) for _, own in self.caching)
        return self.state_bytes + sum(count * _token_bytes(own) for own, count in kept)

    def spare_bytes(self, recipe: Recipe, pages: int) -> int:
        """Of this many more pages in every head that evicts."""
        shapes = [_converted(own, recipe) for _, own in self.caching]
        each = ((own.kv_heads, side) for own in shapes for side in (*recipe.layouts(own.head), POSITIONS))
        return pages * sum(heads * side.body.nbytes * PAGE_TOKENS // side.body.tokens for heads, side in each)

    def most_bytes(self, recipe: Recipe, tokens: int, *, in_engine: bool = False) -> int:
        """A cap under which one sequence can grow to this length, in passes of any size."""
        if recipe.needs_replay:  # which cuts only once the whole text has been prefilled
            recipe = recipe.without_eviction()
        total = self.size(recipe, tokens).bytes
        if recipe.scorer:
            return total + self.spare_bytes(recipe, _PAGES_BETWEEN_CUTS)
        if isinstance(recipe.format, CodedFormat):
            return total
        for _, layer in self.caching:
            shape = _converted(layer, recipe)
            for side in recipe.layouts(shape.head):
                # A sliding window starts and ends inside a page, and a page leaves for the disk only once it is full.
                spare = 2 * bool(shape.window) + bool(recipe.placement)
                if in_engine:  # which counts the exact sinks and recent tokens once more, as pages
                    spare += math.ceil(tokens / side.body.tokens) - _pages(side, tokens)
                frame = side.frame.nbytes * side.framed * (not _pages(side, tokens))
                total += shape.kv_heads * (spare * (side.body.nbytes + _ENTRY_BYTES) + frame)
        return total

    def check(self, recipe: Recipe) -> None:
        shapes = [own for _, own in self.caching]
        has_mla, all_slide = any(shape.is_latent for shape in shapes), all(shape.window for shape in shapes)
        recipe.check_model(ModelTraits(has_mla=has_mla, all_layers_slide=all_slide))
        for method in recipe.methods:
            method.check_sizable()

    def size(self, recipe: Recipe, tokens: int) -> Size:
        """After a prompt of this length."""
        shapes = [(index, _converted(own, recipe)) for index, own in self.caching]
        total = self.state_bytes
        if isinstance(part := recipe.format, CodedFormat):
            coded, shapes = _coded_bytes(part, shapes, tokens)
            total += coded
        groups = [
            _Group(recipe, shape, [index for index, own in shapes if own == shape], tokens)
            for shape in dict.fromkeys(own for _, own in shapes)
        ]
        share = 1.0
        if recipe.placement:
            spare = recipe.placement.resident_bytes - sum(own.reserved_bytes() for own in groups)
            share = max(spare, 0) / max(sum(own.spillable_bytes() for own in groups), 1)
        sizes = [own.size(share) for own in groups]
        return Size(total + sum(own.bytes for own in sizes), sum(own.offloaded_bytes for own in sizes))


def largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """The last number up to `most` that fits, or `least` - 1."""
    return least - 1 + bisect.bisect_right(range(least, most + 1), False, key=lambda own: not fits(own))


def _token_bytes(shape: Attention) -> int:
    return 2 * shape.kv_heads * (shape.head.key_width + shape.head.value_width)


def _converted(shape: Attention, recipe: Recipe) -> Attention:
    if not (head := recipe.latent_head(shape.head)):
        return shape
    return dataclasses.replace(shape, head=head, kv_heads=1, is_latent=True)


def _packed(layout: Layout, length: int) -> int:
    return max(length - layout.sinks - layout.recent, 0) // layout.step * layout.step


def _pages(layout: Layout, length: int, start: int = 0, rounded: Callable[[float], int] = math.ceil) -> int:
    page = layout.body.tokens
    return max(rounded(_packed(layout, length) / page) - max(start - layout.sinks, 0) // page, 0)


def _stream_bytes(layout: Layout, pages: float) -> float:
    fixed = (layout.residual_page.nbytes if layout.residual else 0) + (
        layout.frame.nbytes if layout.framed and pages else 0
    )
    return _TABLE_BYTES + fixed + pages * (layout.body.nbytes + _ENTRY_BYTES)


def _coded_bytes(
    part: CodedFormat, shapes: list[tuple[int, Attention]], tokens: int
) -> tuple[int, list[tuple[int, Attention]]]:
    """Those of the layers that it codes, and the other layers."""
    layers = part.coded_layers([layer for layer, shape in shapes if not shape.window])
    coded = [pair for pair in shapes if pair[0] in layers]
    total = 0.0
    for _, shape in coded:
        for are_keys, side in zip((True, False), part.layouts(shape.head), strict=True):
            pages, width = _pages(side, tokens), side.body.width
            total += pages * side.body.tokens * part.token_bytes(shape.kv_heads, width, are_keys=are_keys)
            total += part.header_bytes(shape.kv_heads, width, are_keys=are_keys) * bool(pages)
            total += shape.kv_heads * side.residual_page.nbytes + _TABLE_BYTES + pages * _ENTRY_BYTES
    return int(total), [pair for pair in shapes if pair not in coded]


class _Group:
    """Layers of one shape."""

    def __init__(self, recipe: Recipe, shape: Attention, members: list[int], tokens: int) -> None:
        self._recipe, self._shape, self._members, self._tokens = recipe, shape, members, tokens
        part = recipe.format
        self.layouts: Layouts = (
            part.uncoded_layouts(shape.head) if isinstance(part, CodedFormat) else recipe.layouts(shape.head)
        )
        self._heads = len(members) * shape.kv_heads
        self._visible = min(tokens, shape.window - 1) if shape.window else tokens
        self._block = sum(side.body.nbytes for side in self.layouts)

    def _kept(self, place: int) -> int | None:
        """For a layer that is cut."""
        if not (scorer := self._recipe.scorer):
            return None
        mean = scorer.budget or (scorer.keep or 1) * self._tokens
        budget = self._recipe.layer_budget(place, len(self._members), mean, self._tokens)
        if budget >= self._visible:
            return None
        return scorer.cut_to(self._visible, budget) if scorer.budget and not scorer.needs_replay else budget

    def reserved_bytes(self) -> int:
        """What a placement sets aside before it keeps any page."""
        sides = sum(_stream_bytes(side, 1) + self._visible / side.body.tokens * _ENTRY_BYTES for side in self.layouts)
        keys, values = self.layouts
        if keys.body.by_channel or (keys.recent, keys.step) != (values.recent, values.step):
            for side, other in ((keys, values), (values, keys)):
                sides += math.ceil(max(other.residual - side.recent, 0) / side.body.tokens) * side.body.nbytes
        return int(
            self._heads * sides + self._buffer_bytes() + self._beside_pages([self._visible] * len(self._members))
        )

    def spillable_bytes(self) -> int:
        return (self._visible // self.layouts[0].body.tokens + 1) * self._heads * self._block

    def _buffer_bytes(self) -> int:
        placement = self._recipe.placement
        return 0 if placement and placement.uses_workers else fetch_buffer_bytes(self.layouts, self._heads)

    def size(self, resident_share: float) -> Size:
        recipe, heads, page = self._recipe, self._shape.kv_heads, self.layouts[0].body.tokens
        kept = [self._kept(place) for place in range(len(self._members))]
        is_uneven = recipe.needs_replay or (recipe.head_allocator is not None and heads > 1)
        quota, near, far = int((self._visible // page + 1) * resident_share), 0.0, 0
        for count, layers in Counter(kept).items():
            length, start = (self._tokens, self._tokens - self._visible) if count is None else (count, 0)
            for side in self.layouts:
                pages: float = _pages(side, length, start)
                if count is not None and is_uneven:  # on average, a head's last page is half full
                    pages = max(length - side.sinks - side.recent - side.step / 2, 0) / side.body.tokens + 0.5
                    pages -= side.step / side.body.tokens / 2
                near += layers * heads * _stream_bytes(side, pages)
            if recipe.placement:
                whole = min(_pages(side, length, start, math.floor) for side in self.layouts)
                far += layers * heads * max(whole - quota, 0) * self._block
            if any(own is not None for own in kept):
                near += layers * heads * _stream_bytes(POSITIONS, _pages(POSITIONS, count or 0))
        if recipe.placement:
            near += self._heads * _SPILLER_BYTES + self._buffer_bytes() * bool(far)
        lengths = [self._visible if own is None else own for own in kept]
        return Size(int(near - far + self._beside_pages(lengths, is_uneven=is_uneven)), far)

    def _beside_pages(self, lengths: list[int], *, is_uneven: bool = False) -> float:
        shape, keys, total = self._shape, self.layouts[0], float(self._heads * _COUNTER_BYTES)
        if scorer := self._recipe.scorer:
            # Attention totals are as wide as the longest head.
            longest = min(int(max(lengths) * (1.25 if is_uneven else 1)), self._visible)
            total += self._heads * self._tracked_bytes(scorer, longest)
        if rule := self._recipe.selection:
            summary, most = Layout(rule.page(keys.body)), 0
            for layer, length in zip(self._members, lengths, strict=True):
                start = self._tokens - length if length == self._visible else 0
                pages = _pages(keys, start + length, start, math.floor) * (layer >= rule.dense_layers)
                total, most = total + shape.kv_heads * _stream_bytes(summary, pages), max(most, pages)
            total += most * rule.score_bytes(keys.body, shape.query_heads)
            total += self._heads * rule.top * rule.reuse * (4 + self._block // keys.body.tokens)
        return total

    def _tracked_bytes(self, scorer: Scorer, longest: int) -> int:
        shape, needs, keys = self._shape, scorer.needs, self.layouts[0]
        group, width = shape.query_heads // shape.kv_heads, keys.body.width
        asked = sum(shape.head.padded_widths[: 1 + shape.is_latent])
        total = 4 * (longest + -longest % PAGE_TOKENS) * needs.total_attention
        total += needs.last_queries * (group * (2 * asked + 4) + 4)
        total += (8 + group * width * (width + 5)) * needs.query_moments
        return total + scorer.head_state_bytes(keys)
