"""Checks a recipe against a model, and makes the heads that it calls for."""

from dataclasses import dataclass
from typing import Self

import torch

from kvfold.errors import RecipeError, UnsupportedModelError
from kvfold.eviction import Streaming
from kvfold.eviction.evictor import EvictingHeads
from kvfold.kernels.choice import choose_kernel
from kvfold.kernels.plan import Kernel
from kvfold.models.probe import LayerShape, ModelSpec, describe
from kvfold.models.rotary import Rotary, find_rotaries
from kvfold.pages.heads import Heads
from kvfold.pages.pool import Pool
from kvfold.recipe import Recipe


@dataclass(frozen=True)
class Blueprint:
    """What a cache and all its forks have in common."""

    spec: ModelSpec
    recipe: Recipe
    kernels: dict[torch.device, Kernel]
    rotaries: dict[int, Rotary]

    @classmethod
    def of(cls, model: torch.nn.Module, recipe: Recipe) -> Self:
        spec = describe(model)
        blueprint = cls(spec, recipe, {shape.device: choose_kernel(shape.device) for shape in spec.layers.values()}, {})
        if blueprint.is_endless:
            remedy = "streaming(shift=false) keeps the original positions instead."
            if spec.rotary_varies:
                raise RecipeError(
                    f"streaming cannot move keys whose rotary frequencies change with the length. {remedy}"
                )
            try:
                blueprint.rotaries.update(find_rotaries(model))
            except UnsupportedModelError as error:
                raise RecipeError(f"{error} {remedy}") from None
        elif recipe.scorer and recipe.scorer.needs.query_moments:
            blueprint.rotaries.update(find_rotaries(model, or_none=True))
        return blueprint

    @property
    def needs_queries(self) -> bool:
        return self.recipe.scorer is not None and self.recipe.scorer.needs.queries

    @property
    def is_endless(self) -> bool:
        """Whether a text may be longer than the model's context."""
        return isinstance(self.recipe.scorer, Streaming) and self.recipe.scorer.shift

    def make_heads(self, pool: Pool, shape: LayerShape, layers: list[int], rows: int) -> Heads:
        if self.recipe.scorer:
            kernel = self.kernels[shape.device]
            return EvictingHeads(
                pool, self.recipe, shape, sequences=rows, members=layers, kernel=kernel, rotaries=self.rotaries
            )
        layouts = self.recipe.format.layouts(shape.head)
        return Heads(pool, layouts, sequences=rows, layers=len(layers), kv_heads=shape.kv_heads, window=shape.window)
