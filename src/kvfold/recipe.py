"""Recipes: one string that says how a cache stores its tokens."""

import dataclasses
import re
from typing import Self

from kvfold.attention import Quest
from kvfold.errors import RecipeError, suggest
from kvfold.eviction import AdaKV, Pyramid, Scorer, Streaming
from kvfold.formats import Exact, Format
from kvfold.options import parse_options
from kvfold.pages.layout import HeadShape, Layouts, Selection
from kvfold.parts import PARTS, Part
from kvfold.placement import Offload, Recall
from kvfold.plugins import load_plugins

MAX_RECIPE_CHARACTERS = 2000

_PART = re.compile(r"([a-z_]\w*)\s*(?:\(([^()]*)\))?", re.ASCII)
_PLUS_OUTSIDE_BRACKETS = re.compile(r"\+(?![^()]*\))")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """At most one part for each axis. Equal recipes have the same `str()`, which parses back to them.

    Recipe.parse("q4(key_bits=8)") == Recipe(kvfold.formats.Q4(key_bits=8))
    """

    format: Format
    scorer: Scorer | None
    head_allocator: AdaKV | None
    layer_allocator: Pyramid | None
    placement: Offload | Recall | None
    attention: Quest | None

    def __init__(self, *parts: Part) -> None:
        chosen: dict[str, Part] = {}
        for part in parts:
            if not isinstance(part, Part):
                raise RecipeError(f"{part!r} is not a part of a recipe. For a string, use Recipe.parse().")
            if part.axis in chosen:
                raise RecipeError(f"A recipe takes one {part.axis}, but has both {chosen[part.axis]} and {part}.")
            chosen[part.axis] = part
        object.__setattr__(self, "format", chosen.get("format", Exact()))
        for axis in ("scorer", "head allocator", "layer allocator", "placement", "attention"):
            object.__setattr__(self, axis.replace(" ", "_"), chosen.get(axis))
        for allocator in filter(None, (self.head_allocator, self.layer_allocator)):
            if self.scorer is None:
                raise RecipeError(f"{allocator} shares out a scorer's budget. Add one, such as snapkv(keep=0.25).")
        if self.scorer and self.head_allocator and not self.scorer.comparable:
            raise RecipeError(f"adakv compares scores between heads, which those of {self.scorer.name} do not allow.")
        if self.placement:
            self.placement.check_beside(self.format, self.scorer, self.attention)

    @property
    def _parts(self) -> list[Part]:
        every = self.scorer, self.head_allocator, self.layer_allocator, self.attention, self.placement, self.format
        return [part for part in every if part]

    def _resolved(self) -> str:
        """With every default written out, so that stored data keeps its meaning if one changes."""
        return "+".join(part._written(with_defaults=True) for part in self._parts)

    @property
    def _is_lossless(self) -> bool:
        return self.format == Exact() and not self.scorer and not self._selection

    @property
    def _selection(self) -> Selection | None:
        selector = self.placement if isinstance(self.placement, Recall) else self.attention
        return selector.selection if selector else None

    def _layouts(self, head: HeadShape) -> Layouts:
        """The format's, as the other parts need them."""
        keys, values = self.format.layouts(head, movable=bool(self.scorer) or isinstance(self.placement, Recall))
        for part in filter(None, (self.attention, self.placement)):
            keys, values = part.adapt((keys, values), head)
        if isinstance(self.scorer, Streaming) and self.scorer.shift and keys.ring:
            # The sinks are rewritten at every cut, so they cannot be packed.
            sinks = max(keys.sinks, self.scorer.sinks)
            keys, values = (dataclasses.replace(side, sinks=sinks) for side in (keys, values))
        if self.placement:
            # A page of keys and a page of values are spilled together, so they must hold the same tokens.
            values = values.in_pages_of(keys.body.tokens)
        return keys, values

    @classmethod
    def parse(cls, recipe: "str | Part | Self") -> Self:
        """Reads parts joined by `+`, each `name` or `name(key=value, ...)`, in any order, case and spacing."""
        if isinstance(recipe, cls):
            return recipe
        if isinstance(recipe, Part):
            return cls(recipe)
        if not isinstance(recipe, str):
            raise RecipeError(f"A recipe is a string such as 'q4', or a kvfold.Recipe, not {type(recipe).__name__}.")
        if len(recipe) > MAX_RECIPE_CHARACTERS:
            raise RecipeError(f"A recipe has at most {MAX_RECIPE_CHARACTERS} characters, not {len(recipe)}.")
        texts = [" ".join(text.split()) for text in _PLUS_OUTSIDE_BRACKETS.split(recipe.lower())]
        if not all(texts):
            raise RecipeError(f"The recipe {recipe!r} has an empty part. Name one, such as 'q4' or 'exact'.")
        return cls(*map(_parse_part, texts))

    def __str__(self) -> str:
        parts = self._parts
        return "+".join(map(str, parts[:-1] if len(parts) > 1 and self.format == Exact() else parts))

    def __repr__(self) -> str:
        return f"Recipe.parse({str(self)!r})"


def _parse_part(text: str) -> Part:
    match = _PART.fullmatch(text)
    if not match:
        raise RecipeError(f"Cannot read {text!r}. Write parts as name or name(key=value, ...), joined by '+'.")
    name, arguments = match.groups("")
    if name not in PARTS:
        load_plugins()
    if name not in PARTS:
        raise RecipeError(f"Unknown recipe part '{name}'. {suggest(name, PARTS)}")
    known = [field.name for field in dataclasses.fields(PARTS[name])]
    return PARTS[name](**parse_options(name, arguments, known, RecipeError))
