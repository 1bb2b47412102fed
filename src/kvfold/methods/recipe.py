"""Recipes: one string that says how a cache stores its tokens."""

import dataclasses
import re
import shlex
from typing import Self

from kvfold.methods.attention import DejaVu, Depth, Less, Linear, Longformer, MInference, Quest, Star, pairs
from kvfold.methods.base import METHODS_BY_NAME, Method
from kvfold.methods.eviction import AdaKV, Pyramid, Scorer, Streaming
from kvfold.methods.offload import Offload, Recall
from kvfold.methods.plugins import load_plugins
from kvfold.methods.quant import F16, MLA, Auto, Exact, Format, Kivi, Rotate, Smooth
from kvfold.methods.quant.coded import CodedFormat
from kvfold.paging.layout import HeadShape, Layouts, Selection
from kvfold.utils.errors import RecipeError, suggest
from kvfold.utils.options import parse_options, split_call

DEFAULT_RECIPE = "f16"
"""What every command uses unless it is given a recipe."""
MAX_RECIPE_CHARACTERS = 2000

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
    latent: MLA | None
    smooth: Smooth | None
    rotate: Rotate | None
    pattern: Star | MInference | Longformer | Linear | None
    residue: Less | None
    routing: DejaVu | Depth | None

    def __init__(self, *parts: Method) -> None:
        chosen: dict[str, Method] = {}
        for part in parts:
            if not isinstance(part, Method):
                raise RecipeError(f"{part!r} is not a part of a recipe. For a string, use Recipe.parse().")
            if part.axis in chosen:
                raise RecipeError(f"A recipe takes one {part.axis}, but has both {chosen[part.axis]} and {part}.")
            chosen[part.axis] = part
        object.__setattr__(self, "format", chosen.get("format", Exact()))
        for field in dataclasses.fields(self)[1:]:
            object.__setattr__(self, field.name, chosen.get(field.name.replace("_", " ")))
        if isinstance(self.format, Auto) and len(parts) > 1:
            raise RecipeError(f"auto chooses all the parts itself, so it does not go with {self.parts[0]}.")
        for allocator in filter(None, (self.head_allocator, self.layer_allocator)):
            if self.scorer is None:
                raise RecipeError(f"{allocator} shares out a scorer's budget. Add one, such as snapkv(keep=0.25).")
        if self.scorer and self.head_allocator and not self.scorer.comparable:
            raise RecipeError(f"adakv compares scores between heads, which those of {self.scorer.name} do not allow.")
        if self.placement:
            self.placement.check_beside(self.format, self.scorer, self.attention)
        self._check_compression()
        pairs.check_pairs(self)

    def _check_compression(self) -> None:
        stored_as, scorer, modifier = self.format, self.scorer, self.smooth or self.rotate
        if isinstance(stored_as, CodedFormat):
            reasons = (
                (scorer, "its tokens cannot leave one by one"),
                (self.placement or self.attention, "they are read only whole and from memory"),
                (self.latent or modifier, "in a basis of its own"),
            )
            for other, reason in reasons:
                if other:
                    raise RecipeError(
                        f"{stored_as.name} codes whole pages, and {reason}. Use {other.name} with q8, q4 or q2."
                    )
        if modifier and isinstance(stored_as, Kivi):
            raise RecipeError(
                f"{modifier.name} is for keys that are coded by token, and kivi's are by channel. Use q4."
            )
        if modifier and scorer and (scorer.needs.query_moments or (isinstance(scorer, Streaming) and scorer.shift)):
            remedy = "streaming(shift=false)" if isinstance(scorer, Streaming) else "another scorer"
            raise RecipeError(
                f"{scorer.name} applies the rotary embedding to stored vectors, whose basis {modifier.name} has "
                f"changed. Use {remedy}."
            )
        if (changer := modifier or self.latent) and isinstance(self.placement, Offload) and self.placement.xcache:
            raise RecipeError(f"offload: xcache stores no keys or values for {changer.name} to change.")
        if self.latent:
            self._check_latent()

    def check_suits(self, *, is_latent: bool, slides: bool, shares_layers: bool = False) -> None:
        """For a model with latent attention or not, all of whose layers slide or not."""
        pairs.check_model(self, is_latent=is_latent, slides=slides, shares_layers=shares_layers)
        if self.latent and is_latent == bool(self.latent.rank):
            if is_latent:
                raise RecipeError("This model has latent attention already, so mla takes no rank.")
            raise RecipeError("This model was not trained with latent attention. To convert it, write mla(rank=...).")
        if is_latent:
            self._check_latent()
        if isinstance(self.format, CodedFormat) and slides:
            raise RecipeError(
                f"{self.format.name} is for layers with full attention, and all of this model's slide. Use q4."
            )

    def _check_latent(self) -> None:
        """For a cache whose one head is a latent and a rotary key."""
        reasons = (
            (isinstance(self.format, CodedFormat) and self.format, "codes the keys and values of ordinary heads"),
            (self.smooth, "is fitted to ordinary keys"),
            (self.selection and (self.attention or self.placement), "chooses tokens by their keys alone"),
            (
                isinstance(self.placement, Offload) and self.placement.near and self.placement,
                "with near=true has workers that cannot read a latent",
            ),
            (
                self.scorer and self.scorer.needs.query_moments and self.scorer,
                "moves whole queries by the rotary embedding",
            ),
        )
        for other, reason in reasons:
            if other:
                raise RecipeError(f"{other.name} {reason}, so it does not go with latent attention.")

    @property
    def calibrated_as(self) -> list[str]:
        return [self.key_of(part) for part in self.parts if part.calibrated_as]

    def key_of(self, part: Method) -> str:
        """In a calibration. `less` is fitted to what its scorer evicts."""
        return f"{self._policy}+{part.calibrated_as}" if isinstance(part, Less) else part.calibrated_as or ""

    @property
    def _policy(self) -> "Recipe":
        return Recipe(*filter(None, (self.scorer, self.head_allocator, self.layer_allocator)))

    @property
    def methods(self) -> list[Method]:
        """The parts that change what the model computes, in a prompt too."""
        return [part for part in (self.pattern, self.residue, self.routing) if part]

    @property
    def undoes_rotary(self) -> bool:
        """Whether what it has calibrated may need the model's rotary embedding."""
        return any(isinstance(part, Linear) or part not in self.methods for part in self.parts if part.calibrated_as)

    @property
    def band(self) -> Longformer | Linear | None:
        return self.pattern if isinstance(self.pattern, Longformer | Linear) else None

    def calibrating_command(self, model: str) -> str:
        return (
            f"kvfold calibrate {shlex.quote(model)} --recipe {shlex.quote(str(self))} --output calibration.safetensors"
        )

    def check_uncalibrated(self, model: str) -> None:
        if self.calibrated_as:
            raise RecipeError(
                f"{self} needs calibration. Make it with: {self.calibrating_command(model)} and give that file as "
                "--calibration, or in Python as calibration=."
            )

    @property
    def parts(self) -> list[Method]:
        every = self.scorer, self.head_allocator, self.layer_allocator, *self.methods, self.attention, self.placement
        return [part for part in (*every, self.latent, self.smooth, self.rotate, self.format) if part]

    def resolved(self) -> str:
        """With every default written out, so that stored data keeps its meaning if one changes."""
        return "+".join(part._written(with_defaults=True) for part in self.parts)

    @property
    def depends_on_passes(self) -> bool:
        """Whether a page depends on more than the tokens up to its own, so that no other text can share it."""
        if self.band or isinstance(self.pattern, MInference) or isinstance(self.routing, Depth):
            return True
        return bool(self.scorer) or (isinstance(self.format, CodedFormat) and self.format.is_blockwise)

    @property
    def is_lossless(self) -> bool:
        """Whether every token is kept and read in 16 bits or more, so that the size of a pass does not matter."""
        return isinstance(self.format, Exact | F16) and not (self.scorer or self.selection or self.methods)

    @property
    def selection(self) -> Selection | None:
        selector = self.placement if isinstance(self.placement, Recall) else self.attention
        return selector.selection if selector else None

    def layouts(self, head: HeadShape) -> Layouts:
        """The format's, as the other parts need them."""
        by_token = bool(self.smooth or self.rotate)
        keys, values = self.format.layouts(
            head, movable=by_token or bool(self.scorer or self.band) or isinstance(self.placement, Recall)
        )
        keys = dataclasses.replace(keys, framed=False) if by_token else keys  # a modifier does a frame's work
        for part in filter(None, (self.attention, self.placement)):
            keys, values = part.adapt((keys, values), head)
        if isinstance(self.scorer, Streaming) and self.scorer.shift and keys.residual:
            # The sinks are rewritten at every cut, so they cannot be packed.
            sinks = max(keys.sinks, self.scorer.sinks)
            keys, values = (dataclasses.replace(side, sinks=sinks) for side in (keys, values))
        if self.placement:
            # A page of keys and a page of values are spilled together, so they must hold the same tokens.
            values = values.in_pages_of(keys.body.tokens)
        return keys, values

    @classmethod
    def parse(cls, recipe: "str | Method | Self") -> Self:
        """Reads parts joined by `+`, each `name` or `name(key=value, ...)`, in any order, case and spacing."""
        if isinstance(recipe, cls):
            return recipe
        if isinstance(recipe, Method):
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
        parts = self.parts
        return "+".join(map(str, parts[:-1] if len(parts) > 1 and self.format == Exact() else parts))

    def __repr__(self) -> str:
        return f"Recipe.parse({str(self)!r})"


def _parse_part(text: str) -> Method:
    if not (call := split_call(text)):
        raise RecipeError(f"Cannot read {text!r}. Write parts as name or name(key=value, ...), joined by '+'.")
    name, arguments = call
    if name not in METHODS_BY_NAME:
        load_plugins()
    if name not in METHODS_BY_NAME:
        raise RecipeError(f"Unknown recipe part '{name}'. {suggest(name, METHODS_BY_NAME)}")
    known = [field.name for field in dataclasses.fields(METHODS_BY_NAME[name])]
    return METHODS_BY_NAME[name](**parse_options(name, arguments, known, RecipeError))
