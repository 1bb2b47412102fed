"""Stores a pass's tokens as its layers hand them over."""

from collections.abc import Callable

from torch import Tensor

from kvfold.attention import MInference, Star
from kvfold.cache.contents import Contents
from kvfold.cache.forward import ForwardPass
from kvfold.cache.ranges import RangeCheck
from kvfold.cache.tokens import LayerTokens, Pending
from kvfold.eviction.budget import Quota
from kvfold.pages.indexing import Indices, Mask

_MOST_FORKED_BYTES = 8 << 20  # of a cache that evicts


class Intake:
    """The last `deferred` tokens are collected from all layers, to be stored in one go. The others are stored layer
    by layer, so that a long prompt is never held unpacked for more than one layer.

    That goes into a fork, so that a pass which fails halfway costs nothing. On a CPU, a large cache that evicts
    works in place instead: a fork keeps the evicted pages alive, and doubles the peak. A GPU may run out of memory in
    any layer.
    """

    def __init__(self, contents: Contents, valid: Mask, deferred: int, quota: Quota, drafts: int = 0) -> None:
        self._valid, self._quota = valid, quota
        self._split = valid.shape[1] - deferred
        self.contents = contents.fork() if self._split and not _works_in_place(contents) else contents
        self._range_check = RangeCheck(contents.blueprint.ranges)
        self.recurrent = contents.recur(valid.shape[1], drafts)
        self._deferred: dict[int, LayerTokens] = {}
        self._unpaired: dict[int, LayerTokens] = {}
        self.on_stored: Callable[[Contents, int], None] = lambda contents, layer: None
        """Told of each layer that is stored by itself."""

    @property
    def is_prompt(self) -> bool:
        return self._quota.is_prompt

    def forward(self, prompt: Indices | None) -> ForwardPass:
        """The pass whose tokens it takes, out of prompts of these lengths if it reads any."""
        contents, pattern = self.contents, self.contents.blueprint.recipe.pattern
        if isinstance(pattern, Star):
            contents.origin = contents.origin.after_star(pattern, contents.timeline.live_counts, self._valid, prompt)
        elif isinstance(pattern, MInference) and prompt is not None and self.recurrent.drafts:
            contents.origin = contents.origin.plain_up_to(0)  # its choices would follow from drafts that are dropped
        queries, joins = contents.blueprint.needs_queries, not self._split
        return ForwardPass(contents, self._valid, self, with_queries=queries, prompt=prompt, joins_layers=joins)

    def __call__(self, layer: int, tokens: LayerTokens) -> None:
        contents, split, route = self.contents, self._split, self.contents.blueprint.arrangement.routes[layer]
        if route.spans_heads or len(route.stored_with) > 1:
            self._unpaired[layer] = tokens
            if layer != route.stored_with[-1]:
                return
            layer, tokens = route.stored_with[0], route.as_stored([*map(self._unpaired.pop, route.stored_with)])
        if split:
            (group, place), stored, valid = contents.places[layer], tokens.part(slice(split)), self._valid[:, :split]
            self._range_check.add(group, [layer], stored, valid)
            if not contents.blueprint.spec.is_on_gpu:
                self._range_check.verify()
            contents.is_intact = False
            contents.store(group, place, stored, valid, self._quota)
            self.on_stored(contents, layer)
            # Copies, as a view would keep the whole prompt's tensor alive.
            tokens = tokens.part(slice(split, None)).map(Tensor.clone)
        self._deferred[layer] = tokens

    def finish(self) -> tuple[Contents, Pending | None]:
        """The contents with all but the deferred tokens, and those. Raises if the recipe cannot hold their numbers."""
        contents, split = self.contents, self._split
        groups, valid = [], self._valid[:, split:]
        for group, layers in enumerate(contents.members if valid.size else ()):
            parts = [self._deferred[layer] for layer in layers if layer in self._deferred]
            groups.append(LayerTokens.join(parts, axis=1))
            self._range_check.add(group, layers, groups[-1], valid)
        self._range_check.verify()
        if split:
            contents.advance(self._valid[:, :split], self._quota)
        if not valid.size:
            contents.states = self.recurrent.without(0)
            return contents, None
        return contents, Pending(valid, groups, self._quota.is_prompt, self.recurrent)


def _works_in_place(contents: Contents) -> bool:
    blueprint = contents.blueprint
    return bool(blueprint.recipe.scorer) and not blueprint.spec.is_on_gpu and contents.nbytes > _MOST_FORKED_BYTES
