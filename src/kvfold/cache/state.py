"""What a `kvfold.Cache` holds between passes, and how it admits and commits the next one."""

import contextlib
import copy
import dataclasses
import warnings
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from kvfold.cache.alignment import align, starts_over
from kvfold.cache.blueprint import Blueprint
from kvfold.cache.contents import Contents
from kvfold.cache.forward_batch import SHORT_PASS_TOKENS, ForwardBatch
from kvfold.cache.ladder import Ladder, move_tokens
from kvfold.cache.limits import Limits, unlimited
from kvfold.cache.origin import Origin
from kvfold.cache.prefix import cut_to_prefix, match_prefix
from kvfold.cache.token_log import UNKNOWN
from kvfold.cache.tokens import LayerTokens, Pending
from kvfold.errors import CacheFullError, ContextLengthError, InputError, SpillError
from kvfold.eviction.budget import Quota
from kvfold.models.fingerprint import ModelIdentity, identify
from kvfold.models.recurrent import States
from kvfold.models.routing import NewTokens
from kvfold.pages.indexing import Indices, Mask

_MOST_DRAFTS = 512  # tokens that a speculative pass holds unpacked until its crop


class CacheState:
    """It knows nothing of transformers' callbacks, which are in `adapter.py`."""

    limits: Limits

    def __init__(self, model: torch.nn.Module, blueprint: Blueprint, ladder: Ladder | None) -> None:
        self.model, self.blueprint, self.spec, self.ladder = model, blueprint, blueprint.spec, ladder
        self.salt = ""
        """A digest, from a store."""
        self.prompt_lengths: Indices | None = None
        """What the rows' lengths will be, while `prefill` feeds them in chunks."""
        self.reset()

    def reset(self) -> None:
        if self.ladder and self.blueprint is not self.ladder.stages[0]:
            self.set_level(self.ladder.stages[0])
        self.contents = Contents(self.blueprint, rows=1)
        self.pending: Pending | None = None
        """The tokens of a speculative pass, which wait for its crop."""
        self.token_keys: Indices | None = None
        """Of the pass that is about to begin."""
        self.hooks_at_check: int | None = None
        """How many hooks the process had registered when the model was last checked."""
        self.is_model_checked = False
        """Whether the next pass may skip that check."""
        self.is_speculative = False
        self.expected_drafts: int | None = None
        self.starts_assisted = False
        """Whether the next pass is the first of assisted decoding."""
        self.peak_bytes = 0
        self.decoder_name = ""

    @property
    def length(self) -> int:
        """The columns seen so far, with padding and with pending tokens."""
        return self.contents.timeline.length + (self.pending.valid.shape[1] if self.pending else 0)

    @property
    def nbytes(self) -> int:
        return self.contents.nbytes + (self.pending.nbytes if self.pending else 0)

    def fork(self) -> Self:
        other = copy.copy(self)
        other.contents, other.hooks_at_check, other.is_model_checked = self.contents.fork(), None, False
        other.peak_bytes = other.nbytes
        return other

    def snapshot(self) -> Contents:
        """Return a fork with all tokens in its pages."""
        self.contents.wait_for(None)
        other = self.fork()
        other.store_pending()
        return other.contents

    def empty(self, rows: int, tokens: int = 0) -> Contents:
        """Return new contents for this cache, which spill as it must once each row has this many tokens."""
        contents = Contents(self.blueprint, rows)
        self.limits.place_loaded(contents, tokens)
        return contents

    def replace(self, contents: Contents) -> None:
        self.contents, self.pending = contents, None
        self.peak_bytes = max(self.peak_bytes, contents.nbytes)

    def adopt(self, contents: Contents) -> None:
        """Replace the contents, or raise CacheFullError if the new ones exceed `max_bytes`."""
        self.limits.check_size(contents.nbytes, contents)
        self.replace(contents)

    def clear(self) -> None:
        """As `reset`, but keep the peak and what `generate` has set up."""
        if self.ladder:
            self.set_level(self.ladder.stages[0])
        self.replace(Contents(self.blueprint, rows=1))

    def take_over(self, fork: Self) -> None:
        """Become what a fork has become, within this cache's own limits."""
        if self.ladder:
            self.set_level(fork.blueprint)
        self.limits.check_size(fork.nbytes, fork.contents)
        self.contents, self.pending, self.starts_assisted = fork.contents, fork.pending, False
        self.peak_bytes, self.decoder_name = max(self.peak_bytes, fork.peak_bytes), fork.decoder_name

    def begin(self, tokens: NewTokens, positions: Tensor | None) -> ForwardBatch:
        """Check that a pass continues the cached text and fits, and begin it. If not, raise and change nothing."""
        keys, self.token_keys = self.token_keys, None
        if keys is None or keys.shape != (tokens.rows, tokens.count):  # an inner module was called by itself
            keys = np.full((tokens.rows, tokens.count), UNKNOWN)
        if self.pending:
            self.is_speculative = False  # assisted generate() leaves it on when it returns
        self.store_pending()
        contents = self.contents
        if starts_over(contents.timeline.length, tokens, positions, assisted=self.starts_assisted):
            warnings.warn(
                "This pass feeds the cached tokens again, so the cache starts over. generate() does so when assisted "
                "decoding begins.",
                stacklevel=2,
            )
            contents = Contents(self.blueprint, tokens.rows)
        contents, valid = align(contents, tokens, positions)
        self._check_model(contents, tokens.count)
        if self.ladder:
            contents = self.downgraded(self.ladder, contents, valid)
        batch = self._admit(contents, valid)
        self._note_origin(batch.contents, keys, valid, positions)
        return batch

    def commit(self, batch: ForwardBatch) -> None:
        """Store a pass's tokens, or keep them pending if a crop may take some back."""
        before, self.starts_assisted = self.contents, False
        self.contents, self.pending = batch.commit_later()
        if not self.is_speculative and self.pending:
            try:
                self.store_pending(batch.quota)
            except (SpillError, torch.OutOfMemoryError):
                self.contents, self.pending = before, None
                raise
        else:
            self.peak_bytes = max(self.peak_bytes, self.nbytes)

    def store_pending(self, quota: Quota | None = None) -> None:
        contents, pending = self.contents, self.pending
        contents.check_intact()
        if pending:
            # In place, since a fork for each token would copy every residual page, unless a full disk could stop it.
            contents = contents.fork() if contents.may_spill(pending.valid) else contents
            contents.store_pending(pending, quota or self._quota(contents, pending.valid, pending.is_prompt))
            self.replace(contents)

    def fill(self, layers: dict[int, LayerTokens], states: States) -> None:
        """Fill an empty cache with an observed prompt, exactly as a pass over that prompt would have."""
        rows, _, _, count, _ = next(iter(layers.values())).keys.shape
        self.prompt_lengths = np.full(rows, count)
        try:
            batch = self._admit(Contents(self.blueprint, rows), np.ones((rows, count), bool))
            for layer, tokens in layers.items():
                batch.add_layer(
                    layer, tokens if self.blueprint.needs_queries else LayerTokens(tokens.keys, tokens.values)
                )
            self.commit(batch)
            self.contents.states = states
        finally:
            self.prompt_lengths = None

    def keep_common_prefix(self, keys: Indices, mask: Mask, reusable: int, *, may_differ: bool) -> None:
        """Drop what a prompt of these token keys does not begin with, and all past `reusable` tokens."""
        self.store_pending()
        contents, current = self.contents, identify(self.model)
        length, made_by = contents.timeline.length, contents.origin.model or current
        rows, shared = match_prefix(contents, keys, mask)
        if keys.shape[1] <= length and 2 * shared < keys.shape[1] and not may_differ:
            raise InputError(
                f"The cache holds {length:,} tokens of a text that this prompt of {keys.shape[1]:,} does not continue. "
                "Pass the whole text, and not only its new tokens. For another text, use a new cache or reset(), and "
                "in a pipeline Cache(model, recipe, per_prompt=True)."
            )
        # A new hook may be meant for only the tokens from here on, but not for a prompt that is run again.
        if made_by.content != current.content or (made_by.patches != current.patches and shared < length):
            shared = 0
        if self.spec.has_dynamic_rope(keys.shape[1]):
            shared = 0
        shared = min(shared, reusable, keys.shape[1] - 1)  # the last token is needed for its logits
        if shared and (prefix := cut_to_prefix(contents, rows, shared)):
            self._accept_model(prefix, current)
            self.replace(self.limits.make_room(prefix, 0, prefix.timeline.nbytes))
            self.is_model_checked = True
        else:
            self.clear()

    def set_level(self, stage: Blueprint) -> None:
        assert self.ladder is not None
        self.blueprint, self.limits = stage, self.ladder.limits(stage, self.limits.max_bytes or 0)

    def expect_prompt(self, rows: int, tokens: int) -> None:
        """For an empty cache with `auto`: go to the level that such a prompt will need."""
        if self.ladder:
            with contextlib.suppress(CacheFullError):  # the pass will say so
                prompt = np.ones((rows, tokens), bool)
                self.set_level(self.ladder.choose(self.empty(rows), prompt, 0, self.limits.max_bytes or 0))
            self.contents = self.empty(1)

    def downgraded(self, ladder: Ladder, contents: Contents, valid: Mask) -> Contents:
        """Return the contents at a level with room for this pass, and for the rest of a prompt that comes in chunks."""
        drafts, _ = self._classify(valid.shape[1], contents.timeline.length)
        self.check_context(contents, valid[:, : valid.shape[1] - drafts])
        if self.prompt_lengths is not None:
            later = self.prompt_lengths - contents.timeline.live_counts - valid.sum(1)
            valid = np.hstack([valid, np.arange(later.max()) < later[:, None]])
        cap = self.limits.max_bytes or 0
        if (stage := ladder.choose(contents, valid, drafts, cap)) is contents.blueprint:
            return contents
        empty, limits = Contents(stage, len(valid)), ladder.limits(stage, cap)
        limits.place_loaded(empty, contents.timeline.length)
        self.contents = contents  # so that nothing else holds on to the pages
        moved = move_tokens(contents, empty, limits)
        self.set_level(stage)
        self.replace(moved)
        return moved

    def check_context(self, contents: Contents, prompt: Mask) -> None:
        """Raise ContextLengthError if these tokens would end past the model's context."""
        limit = self.spec.context_length
        # A reply may run past the limit, as with any cache: stopping it would lose what has been generated.
        if limit is None or prompt.shape[1] <= 1:
            return
        if self.blueprint.is_endless:
            length = contents.longest_head + int(prompt.sum(1).max())
            remedy = (
                "The budget and one chunk must fit in it: lower the budget, or use prefill() or prefill_chunk_size."
            )
        else:
            length = int((contents.timeline.live_counts + prompt.sum(1)).max())
            remedy = "Shorten it, or raise model.config.max_position_embeddings before building the cache."
        if length > limit:
            raise ContextLengthError(
                f"The prompt reaches {length:,} tokens, but the model's context is {limit:,}. {remedy}"
            )

    def uses_long_rope(self, length: int, positions: Tensor | None) -> bool:
        """Whether a `longrope` model uses its long frequencies for a pass that ends at this length."""
        return self.spec.has_long_rope(length if positions is None else int(positions.max()) + 1)

    def _check_model(self, contents: Contents, count: int) -> None:
        """Refuse to add to tokens that other weights made. That reads all the weights, so decode steps skip it."""
        hooks, is_checked, self.is_model_checked = RemovableHandle.next_id, self.is_model_checked, False
        is_due = not is_checked and (self.hooks_at_check != hooks or (count > 1 and not self.is_speculative))
        if is_due and contents.origin.model and contents.timeline.length:
            self._accept_model(contents, identify(self.model))
        self.hooks_at_check = hooks

    def _accept_model(self, contents: Contents, current: ModelIdentity) -> None:
        made_by = contents.origin.model
        if made_by and current.content != made_by.content:
            raise InputError(
                "The model's weights, adapters or configuration have changed since this cache read its first token. "
                "Use a new cache, or call reset()."
            )
        if made_by and current.patches != made_by.patches:  # a hook may be meant for only the tokens from here on
            contents.origin = contents.origin.plain_up_to(contents.timeline.live_counts)
        elif made_by:
            contents.origin = dataclasses.replace(contents.origin, model=current)

    def _note_origin(self, contents: Contents, keys: Indices, valid: Mask, positions: Tensor | None) -> None:
        held, seen = contents.timeline.live_counts, contents.timeline.length
        origin = contents.origin.with_tokens(seen, keys, held, valid)
        if self.spec.needs_restart and not seen:
            origin = dataclasses.replace(origin, has_long_rope=self.uses_long_rope(keys.shape[1], positions))
        if len(valid) > 1 and self.limits.sets_budget:  # which a row alone would have to itself
            origin = origin.plain_up_to(0)
        contents.origin = origin.after_pass(self.spec, held, valid, positions)

    def _admit(self, contents: Contents, valid: Mask) -> ForwardBatch:
        count = valid.shape[1]
        if not contents.timeline.length:
            contents.origin = dataclasses.replace(Origin.of_rows(len(valid)), model=identify(self.model))
        drafts, is_prompt = self._classify(count, contents.timeline.length)
        self.check_context(contents, valid[:, : count - drafts])
        quota = self._quota(contents, valid, is_prompt)
        if drafts and quota.is_share:
            quota = unlimited(len(valid), is_prompt)  # the prompt's length is known only after the crop
        self.limits.place(contents, valid, drafts)
        revocable, prompt_lengths = min(drafts, (self.expected_drafts or SHORT_PASS_TOKENS) + 1), self.prompt_lengths
        following = 0
        if is_prompt or prompt_lengths is not None:
            lengths = contents.timeline.live_counts + valid.sum(1)
            following = 0 if prompt_lengths is None else int((prompt_lengths - lengths).max())
            prompt_lengths = lengths - revocable if prompt_lengths is None else prompt_lengths
        self.limits.check_pass(contents, valid, drafts, quota, following)
        if drafts == count:  # nothing is cut until the crop
            contents = self.limits.make_room(
                contents, contents.unpacked_bytes(drafts), self._set_aside(contents, valid)
            )
        return ForwardBatch(
            contents, valid, quota, prompt_lengths=prompt_lengths, deferred=drafts or None, drafts=revocable
        )

    def _classify(self, count: int, seen: int) -> tuple[int, bool]:
        """Return how many of a pass's last tokens wait for a crop, and whether it is a prefill."""
        if not self.is_speculative:
            return 0, count > 1 or not seen or self.prompt_lengths is not None
        expected = self.expected_drafts
        if expected is None:
            return min(count, _MOST_DRAFTS), not seen or count > _MOST_DRAFTS
        if not seen or count > 2 * expected + 8:
            return min(count, expected + 1), True
        self.expected_drafts = max(expected, count - 1)  # generate() drafts more while the drafts are good
        return count, False

    def _quota(self, contents: Contents, valid: Mask, is_prompt: bool) -> Quota:
        if self.blueprint.recipe.scorer is None:
            return unlimited(len(valid), is_prompt)
        lengths = contents.timeline.live_counts + valid.sum(1) if self.prompt_lengths is None else self.prompt_lengths
        return self.limits.quota(contents, lengths, is_prompt=is_prompt, set_aside=self._set_aside(contents, valid))

    def _set_aside(self, contents: Contents, valid: Mask) -> int:
        """Return the bytes that a budget cannot have: the padding mask, and room for the next drafts."""
        drafts = (self.expected_drafts or SHORT_PASS_TOKENS) + 4 if self.is_speculative else 0
        return contents.timeline.extended(valid).nbytes + contents.unpacked_bytes(drafts)
