"""How much memory a request takes under a recipe, from the page layouts alone."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvfold.methods.eviction.base import Scorer
from kvfold.methods.recipe import Recipe
from kvfold.paging.layout import MAX_TOKENS, PAGE_TOKENS, HeadShape
from kvfold.utils.errors import RecipeError

Numbers = NDArray[np.float64]

_POSITION_BYTES = 4


def check_sized(recipe: Recipe) -> None:
    if (scorer := recipe.scorer) and scorer.budget is None and scorer.keep is None:
        raise RecipeError(
            f"{scorer.name} needs a size for each request. Write {scorer.name}(budget=512) or {scorer.name}(keep=0.25)."
        )


@dataclass(frozen=True)
class HeadGroup:
    """KV heads that are alike, over all layers."""

    count: int
    head: HeadShape
    window: int = 0
    kv_heads: int = 1
    """Of one layer."""

    def under(self, recipe: Recipe) -> "HeadGroup":
        """A conversion to latent attention leaves one head in each layer."""
        if not (head := recipe.latent_head(self.head)):
            return self
        return HeadGroup(self.count // self.kv_heads, head, self.window)

    @property
    def token_bytes_16bit(self) -> int:
        return 2 * self.count * (self.head.key_width + self.head.value_width)


@dataclass(frozen=True)
class Ramp:
    """Each kept token after the first `begin`, up to `end`, adds this much."""

    slope: float
    begin: float = 0
    end: float = MAX_TOKENS


@dataclass(frozen=True)
class Footprint:
    """A request keeps some of its tokens, and its size follows from how many. By default, a token has size 1."""

    ramps: tuple[Ramp, ...] = (Ramp(1),)
    fixed: float = 0
    page: int = 1
    """Memory is taken this many tokens at a time."""
    scorer: Scorer | None = None

    @classmethod
    def of(cls, recipe: Recipe, groups: tuple[HeadGroup, ...], page: int = PAGE_TOKENS, fixed: float = 0) -> Self:
        """In bytes. It leaves out page tables, buffers for reading files, and what a scorer remembers."""
        scorer, placement, selection = recipe.scorer, recipe.placement, recipe.selection
        check_sized(recipe)
        bodies, others = [], []
        for group in (own.under(recipe) for own in groups):
            layouts, end = recipe.layouts(group.head), group.window or MAX_TOKENS
            if not group.window:
                end = min([end, *filter(None, (method.most_tokens for method in recipe.attention_methods))])
            for side in layouts:
                fixed += group.count * (
                    (side.residual_page.nbytes if side.residual else 0) + side.framed * side.frame.nbytes
                )
                slope = group.count * side.body.nbytes / side.body.tokens
                bodies.append(Ramp(slope, min(side.sinks + side.residual, end), end))
            if selection:
                keys = layouts[0].body
                others.append(Ramp(group.count * selection.page(keys).nbytes / keys.tokens, bodies[-1].begin, end))
            if scorer:
                others.append(Ramp(group.count * _POSITION_BYTES, 0, end))
        if placement:
            resident = max(placement.resident_bytes - fixed, 0) / sum(ramp.slope for ramp in bodies)
            # A page is moved out only once it is full.
            resident = 0 if placement.fetches_tokens else max(resident, page)
            bodies = [Ramp(own.slope, own.begin, min(own.end, own.begin + resident)) for own in bodies]
        return cls((*bodies, *others), fixed, page, scorer)

    def keeping(self, prompt: ArrayLike) -> tuple[Numbers, Numbers]:
        """The tokens that it keeps of such a prompt, and the most that a reply takes that to."""
        prompt, scorer = np.asarray(prompt, np.float64), self.scorer
        most = np.full_like(prompt, MAX_TOKENS)
        if scorer is None:
            return prompt, most
        kept = np.minimum(prompt, scorer.budget) if scorer.budget else np.ceil((scorer.keep or 1) * prompt)
        if scorer.budget and not scorer.needs_replay:
            most[...] = scorer.budget + scorer.slack_for(scorer.budget)
        elif scorer.continuous:
            most = np.maximum(kept, sum(scorer.protected(0)) + PAGE_TOKENS)
        return kept, most

    def paged_size(self, kept: ArrayLike) -> NDArray[np.int64]:
        total = np.full(np.shape(kept), float(self.fixed))
        for ramp in self.ramps:
            total += ramp.slope * self.page * np.ceil((np.clip(kept, ramp.begin, ramp.end) - ramp.begin) / self.page)
        return np.asarray(np.ceil(total), np.int64)

    @property
    def _mean_fixed(self) -> float:
        return self.fixed + (self.page - 1) / 2 * math.fsum(ramp.slope for ramp in self.ramps if ramp.end > ramp.begin)

    def size(self, prompt: ArrayLike, stage: ArrayLike) -> Numbers:
        """After this many decode steps, with its last pages half empty."""
        kept, most = self.keeping(prompt)
        kept = np.minimum(kept + np.asarray(stage), most)
        ramps = (ramp.slope * (np.minimum(np.maximum(kept, ramp.begin), ramp.end) - ramp.begin) for ramp in self.ramps)
        return np.asarray(sum(ramps, self._mean_fixed))

    def work(self, prompt: ArrayLike, first: ArrayLike, last: ArrayLike) -> Numbers:
        """The sum of `size` over the stages from `first` to `last`."""
        total = self._mean_fixed * (np.asarray(last) - np.asarray(first) + 1)
        for ramp in self.ramps:
            upper, lower = (self.kept_over(prompt, first, last, limit) for limit in (ramp.end, ramp.begin))
            total = total + ramp.slope * (upper - lower)
        return np.asarray(total)

    def kept_over(self, prompt: ArrayLike, first: ArrayLike, last: ArrayLike, limit: float = MAX_TOKENS) -> Numbers:
        """The sum of the kept tokens over those stages, counting at most `limit` in each."""
        kept, most = self.keeping(prompt)
        start, most, count = kept + np.asarray(first), np.minimum(most, limit), np.asarray(last) - np.asarray(first) + 1
        growing = np.clip(np.ceil(most - start), 0, count)
        return np.asarray(growing * (start + (growing - 1) / 2) + (count - growing) * most)
