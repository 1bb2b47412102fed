"""What an engine's recipe means for its requests: how large their caches get, and where they can be cut or resumed."""

import bisect
import dataclasses
import math
from collections import Counter

import numpy as np
import torch

from kvfold.attention import Star
from kvfold.cache.blueprint import Blueprint, Homes
from kvfold.cache.contents import Contents
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.limits import Limits, unlimited
from kvfold.cache.model_runner import ModelRunner
from kvfold.cache.replay import QUESTION_TOKENS
from kvfold.calibration.file import Calibrated
from kvfold.eviction import KVzip
from kvfold.eviction.budget import Quota
from kvfold.pages.indexing import Mask, all_valid
from kvfold.pages.layout import MAX_TOKENS
from kvfold.pages.pool import Pool
from kvfold.placement.directories import SpillDirs
from kvfold.recipe import Recipe
from kvfold.scheduling.footprint import Footprint, HeadGroup, check_sized
from kvfold.store.blocks import Blocks

_ENDLESS_TOKENS = 1 << 20


class Caches:
    """All the contents that it makes share one pool on each device."""

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        chunk_tokens: int,
        spill_dirs: SpillDirs,
        calibration: Calibrated = None,
        *,
        whole_context: bool = False,
    ) -> None:
        """`whole_context` is for a runner that keeps requests apart by `long_from`, and restarts them there."""
        self.recipe, self.limits, scorer = recipe, Limits(recipe, None, is_per_row=True), recipe.scorer
        self.recipe_name = str(recipe)
        check_sized(recipe)
        self.model, self.blueprint = model, Blueprint.of(model, recipe, spill_dirs, calibration)
        self.runner = ModelRunner(model, self.blueprint)
        self._sizer = Contents(self.blueprint, rows=1)  # empty for good, and in a pool of its own
        self.limits.check_feasible(self._sizer)
        self.renew()
        spec, shape = self.blueprint.spec, Blocks(self._sizer)
        shapes = Counter((layer.head, layer.window, layer.kv_heads) for layer in spec.layers.values())
        self.heads = tuple(HeadGroup(layers * alike[-1], *alike) for alike, layers in shapes.items())
        self.footprint = Footprint.of(recipe, self.heads, fixed=spec.state_bytes)
        self.is_lossless = recipe._is_lossless
        """Whether a cache is the same however its tokens were divided into passes."""
        self.grain = 0 if self.is_lossless else chunk_tokens
        self.resumes_anywhere, self._opening, self._step = shape.are_enough, shape.opening, shape.step
        self.resumes_within_prompts = not scorer or (scorer.keep is None and not isinstance(scorer, KVzip))
        """Otherwise, what is kept of a prompt's beginning depends on its length."""
        self.context_length = spec.context_length or _ENDLESS_TOKENS
        self.long_from = MAX_TOKENS
        """With `longrope`, a text of this many tokens has other rotary frequencies, for all of its tokens."""
        if spec.rotary_limit and spec.needs_restart and whole_context:
            self.long_from = spec.rotary_limit + 1
        elif spec.rotary_limit:  # a pass that reaches past it would change all the requests in it
            self.context_length = min(self.context_length, spec.rotary_limit)
        self.longest = self.context_length
        """Of a prompt with its reply."""
        if scorer and scorer.budget and self.blueprint.is_endless:
            most_slots = scorer.budget + scorer.slack_for(scorer.budget) + chunk_tokens
            self.longest = _ENDLESS_TOKENS if most_slots <= self.context_length else self.context_length

    def renew(self, homes: Homes | None = None) -> None:
        """Begin new pools, spill files and workers, or move to the given ones."""
        homes = homes or self.blueprint.make_homes()
        self.blueprint = dataclasses.replace(self.blueprint, homes=homes)
        self.pools: list[Pool] = [pool for pool, _ in homes.values()]

    def empty(self, tokens: int = 0) -> Contents:
        """Return a cache of one row, which spills as it must once it has this many tokens."""
        contents = Contents(self.blueprint, rows=1)
        self.limits.place_loaded(contents, tokens)
        return contents

    def begin(
        self, contents: Contents, token_ids: list[int], prompt: int | None = None, deferred: int | None = None
    ) -> ForwardBatch:
        """Begin a pass with a token for each row, or with a chunk of one prompt of `prompt` tokens."""
        valid, quota = self.prepare(contents, len(token_ids) // contents.timeline.rows, prompt)
        lengths = None if prompt is None else np.array([prompt])
        return ForwardBatch(contents, valid, quota, token_ids=token_ids, prompt_lengths=lengths, deferred=deferred)

    def prefilled(self, known: int) -> int:
        """How many of a request's tokens are read as a prompt.

        Unless a cache can be cut back with no loss, the last token is decoded. A prompt that comes again then resumes
        from the very state that it had the first time, and gets the same reply.
        """
        return known if self.is_lossless and self.resumes_anywhere else known - 1

    def zipped(self, prompt: int, hit: int | None) -> int:
        """Where kvzip compresses a prompt, or 0. It is meant for documents, and must not cut the question.

        After a hit with less than a question's length left, that is at once, so that earlier turns are compressed too.
        """
        if not isinstance(self.recipe.scorer, KVzip):
            return 0
        return max(prompt - 1 - QUESTION_TOKENS, hit + 1 if hit else 0)

    def cut_point(self, contents: Contents, tokens: int, prompt: int) -> int:
        """The most tokens, up to these, that a fork of the contents can be cropped to with nothing packed twice."""
        if isinstance(star := self.recipe.pattern, Star):
            # The question must have seen everything: as the same question, or as the end of an earlier turn.
            context, plain = star.context_of(prompt), contents.origin.plain[0]
            if plain != context and not plain < tokens == contents.timeline.length:
                tokens = min(tokens, context)
        excess = contents.timeline.length - tokens
        if not excess:
            return tokens
        if (
            self.recipe._depends_on_passes
            or contents.states
            or any(heads.keys.start.any() for heads in contents.groups)
        ):
            return 0
        sides = [side for heads in contents.groups for side in (heads.keys, heads.values)]
        if all(not side.layout.ring or tokens >= side.packed.max() for side in sides):
            return tokens
        return tokens - (tokens - self._opening) % self._step if tokens >= self._opening else tokens

    def prepare(self, contents: Contents, count: int, prompt: int | None) -> tuple[Mask, Quota]:
        """For a pass of `count` tokens a row, out of a prompt of this length if it is reading one."""
        valid = all_valid(contents.timeline.rows, count)
        if not (self.recipe.scorer or self.recipe.placement):
            return valid, unlimited(len(valid), prompt is not None)
        lengths = contents.timeline.live_counts + count if prompt is None else np.array([prompt])
        self.limits.place(contents, valid, 0)
        return valid, self.limits.quota(contents, lengths, is_prompt=prompt is not None)

    def growth(self, contents: Contents, count: int, prompt: int | None = None, *, if_alone: bool = False) -> int:
        """The most bytes that such a pass can add. `if_alone` supposes that nothing else holds its pages."""
        if count == 1 and contents.timeline.length and contents.decodes_in_place():
            return 0
        valid, quota = self.prepare(contents, count, prompt)
        contested = 0 if if_alone else sum(heads.contested_bytes() for heads in contents.groups)
        return max(self.limits.bytes_after(contents, valid, 0, quota) - contents.nbytes + contested, 0)

    def most_bytes(self, prompt: int, output: int) -> int:
        """The most that a request needs by itself. Any thread may ask."""
        contents, placement = self._sizer.fork(), self.recipe.placement
        if not placement:
            return self._most_bytes(contents, prompt, output)
        sizes = []
        for quota in (0, MAX_TOKENS):
            for spiller in filter(None, (heads.spiller for heads in contents.groups)):
                spiller.quota = quota
            sizes.append(self._most_bytes(contents, prompt, output))
        return min(max(sizes[0], placement.resident_bytes), sizes[1])

    def _most_bytes(self, contents: Contents, prompt: int, output: int) -> int:
        scorer, tokens = self.recipe.scorer, prompt + output
        # With a scorer, heads may be uneven.
        whole = contents.most_bytes(tokens, tokens + bool(scorer))
        if scorer is None or isinstance(scorer, KVzip):
            return whole
        kept = scorer.budget or math.ceil((scorer.keep or 1) * prompt) + output + 1
        return min(whole, self.limits.most_bytes(scorer, contents, kept))

    def longest_reply(self, prompt: int, capacity: int, most: int) -> int:
        """-1 if the prompt itself does not fit."""
        if self.most_bytes(prompt, most) <= capacity:
            return most
        return bisect.bisect_right(range(most), capacity, key=lambda output: self.most_bytes(prompt, output)) - 1
