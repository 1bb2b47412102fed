"""Takes a cache through forward passes. `Cache` adds what users call."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from kvfold.cache.alignment import align, starts_over
from kvfold.cache.blueprint import Blueprint
from kvfold.cache.contents import Contents
from kvfold.cache.forward import ForwardPass
from kvfold.cache.intake import Intake
from kvfold.cache.ladder import Ladder, move_tokens
from kvfold.cache.limits import Limits, unlimited
from kvfold.cache.origin import Origin
from kvfold.cache.token_log import UNKNOWN
from kvfold.cache.tokens import LayerTokens, Observer, Pending
from kvfold.devices.memory import DeviceFullError
from kvfold.errors import ContextLengthError, InputError, SpillError
from kvfold.eviction.budget import Quota
from kvfold.models.fingerprint import ModelIdentity, identify, state_of
from kvfold.models.hooks import TokenAwareCache
from kvfold.models.recurrent import RecurrentPass, States
from kvfold.models.routing import AttentionCall, NewTokens, Shortcut, TapedLayer
from kvfold.models.steering import Overrides
from kvfold.pages.indexing import Indices, Mask

# Up to either of these, storing all layers of a pass at once costs little memory and saves much time.
_SHORT_PASS_TOKENS = 16
_SHORT_PASS_BYTES = 8 << 20
_MOST_DRAFTS = 512  # tokens that a speculative pass holds unpacked until its crop
_FOREIGN = "This cache was built for another model. Build a new cache for this one."


def deferred_tokens(contents: Contents, count: int) -> int:
    """Of a pass of `count`, those that are stored at its end: all or none."""
    return count if count <= _SHORT_PASS_TOKENS or contents.unpacked_bytes(count) <= _SHORT_PASS_BYTES else 0


class Driver(TokenAwareCache):
    _limits: Limits

    def __init__(self, model: torch.nn.Module, blueprint: Blueprint, ladder: Ladder | None) -> None:
        super().__init__(blueprint.spec.windows, may_be_latent=bool(blueprint.spec.latents))
        self._model, self._blueprint, self._spec = model, blueprint, blueprint.spec
        self._ladder = ladder
        self._observer: Observer | None = None
        self._prompt_lengths: Indices | None = None
        """What the rows' lengths will be, while `prefill` is reading them in chunks."""
        self.reset()

    def reset(self) -> None:
        """Empties the cache and frees its pages."""
        if self._ladder and self._blueprint is not self._ladder.stages[0]:
            self._stand_at(self._ladder.stages[0])
        self._contents = Contents(self._blueprint, rows=1)
        self._pending: Pending | None = None
        self._pass: tuple[ForwardPass, Intake | None] | None = None
        self._announced = None
        self._positions: Tensor | None = None
        self._token_keys: Indices | None = None
        """Of the pass that is about to begin."""
        self._hooks_at_check: int | None = None
        """How many hooks the process had registered when the model was last checked."""
        self._expected_drafts: int | None = None
        self._assisted_begins = False
        self._peak_bytes = 0
        self.record_past = False

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, each pass waits unpacked for its `crop`. A pass that gets none ends that."""
        self._store_pending()
        self.record_past = True
        self._expected_drafts = kwargs.get("recurrent_states_to_keep")
        self._assisted_begins = self._expected_drafts is not None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._contents.timeline.length + (self._pending.valid.shape[1] if self._pending else 0)

    @property
    def _bytes(self) -> int:
        return self._contents.nbytes + (self._pending.nbytes if self._pending else 0)

    def _announce(self, tokens: NewTokens) -> None:
        super()._announce(tokens)
        self._pass = None  # of a pass that failed halfway

    def _enter(self, positions: Tensor | None) -> None:
        self._positions, self._pass, self._announced = positions, None, None

    def _recurrent(self) -> RecurrentPass:
        if self._pass is None:
            if self._announced is None or not self._spec.states:
                raise InputError(_FOREIGN)
            self._pass = self._begin(self._positions)
        return self._pass[1].recurrent if self._pass[1] else self._states

    def _overrides(self) -> Overrides:
        return self._pass[0].overrides() if self._pass else {}

    def _takes_tapes(self) -> bool:
        return self._announced is not None and not self._blueprint.recipe.routing

    def _shortcut(self, layer: TapedLayer) -> Shortcut | None:
        return self._pass and self._pass[0].shortcut(layer)

    def _accept(self, layer: TapedLayer, kept: Tensor, place: int) -> None:
        assert self._pass is not None
        self._pass[0].accept(layer, kept, place)
        if self._pass[0].is_finished and not self._spec.states:
            self._end()

    def _leave(self) -> None:
        if self._pass and self._pass[0].is_finished:
            self._end()

    def _end(self) -> None:
        assert self._pass is not None
        intake, self._pass = self._pass[1], None
        self._announced, self._positions, self._assisted_begins = None, None, False
        if intake:
            self._finish(intake)

    def _attend(self, call: AttentionCall) -> Tensor:
        try:
            return self._attend_and_store(call)
        except torch.OutOfMemoryError as error:
            if self._contents.is_intact and not isinstance(error, DeviceFullError):
                raise DeviceFullError from error
            raise

    def _attend_and_store(self, call: AttentionCall) -> Tensor:
        try:
            if self._pass is None or not self._pass[0].has_begun:
                if call.module is not self._spec.first_attention():
                    raise InputError(_FOREIGN)
                call.check()
                self._pass = self._pass or self._begin(call.positions)
            forward = self._pass[0]
            output = forward.attend(call)
        except BaseException:
            self._pass = self._announced = None
            raise
        if forward.is_finished and not self._spec.states:
            self._end()
        return output

    def _begin(self, positions: Tensor | None) -> tuple[ForwardPass, Intake | None]:
        tokens = self._announced
        assert tokens is not None, "update() refuses a pass that was not announced"
        keys, self._token_keys = self._token_keys, None
        if keys is None or keys.shape != (tokens.rows, tokens.count):  # an inner module was called by itself
            keys = np.full((tokens.rows, tokens.count), UNKNOWN)
        if self._pending:
            self.record_past = False  # assisted generate() leaves it on when it returns
        self._store_pending()
        contents = self._contents
        if starts_over(contents.timeline.length, tokens, positions, assisted=self._assisted_begins):
            warnings.warn(
                "This pass feeds the cached tokens again, so the cache starts over. generate() does so when assisted "
                "decoding begins.",
                stacklevel=2,
            )
            contents = Contents(self._blueprint, tokens.rows)
        contents, valid = align(contents, tokens, positions)
        if self._observer:
            self._states = contents.recur(tokens.count)
            return ForwardPass(contents, valid, self._observer, with_queries=True), None
        self._check_model(contents, tokens.count)
        if self._ladder:
            contents = self._stepped_down(self._ladder, contents, valid)
        intake = self._admit(contents, valid)
        self._note_origin(intake.contents, keys, valid, positions)
        prompt = self._prompt_lengths
        if prompt is None and intake.is_prompt:
            prompt = contents.timeline.live_counts + valid.sum(1) - intake.recurrent.drafts
        return intake.forward(prompt), intake

    def _stand_at(self, stage: Blueprint) -> None:
        assert self._ladder is not None
        self._blueprint, self._limits = stage, self._ladder.limits(stage, self._limits.max_bytes or 0)

    def _stepped_down(self, ladder: Ladder, contents: Contents, valid: Mask) -> Contents:
        """The contents at a stage with room for this pass, and for the rest of a prompt that comes in chunks."""
        drafts, _ = self._classify(valid.shape[1], contents.timeline.length)
        self._check_context(contents, valid[:, : valid.shape[1] - drafts])
        if self._prompt_lengths is not None:
            later = self._prompt_lengths - contents.timeline.live_counts - valid.sum(1)
            valid = np.hstack([valid, np.arange(later.max()) < later[:, None]])
        cap = self._limits.max_bytes or 0
        if (stage := ladder.choose(contents, valid, drafts, cap)) is contents.blueprint:
            return contents
        empty, limits = Contents(stage, len(valid)), ladder.limits(stage, cap)
        limits.place_loaded(empty, contents.timeline.length)
        self._contents = contents  # so that nothing else holds on to the pages
        moved = move_tokens(contents, empty, limits)
        self._stand_at(stage)
        self._replace(moved)
        return moved

    def _check_model(self, contents: Contents, count: int) -> None:
        """Refuses to add to tokens that other weights made. It takes milliseconds, so most decode steps skip it."""
        made_by, hooks = contents.origin.model, RemovableHandle.next_id
        is_due = self._hooks_at_check != hooks or (count > 1 and not self.record_past)
        if is_due and made_by and contents.timeline.length and made_by.state != state_of(self._model):
            self._accept_model(contents, identify(self._model))
        self._hooks_at_check = hooks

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
        if self._spec.needs_restart and not seen:
            origin = dataclasses.replace(origin, has_long_rope=self._is_long(keys.shape[1], positions))
        if len(valid) > 1 and self._limits.sets_budget:  # which a row alone would have to itself
            origin = origin.plain_up_to(0)
        contents.origin = origin.after_pass(self._spec, held, valid, positions)

    def _is_long(self, length: int, positions: Tensor | None) -> bool:
        """Whether a `longrope` model uses its long frequencies for a pass that ends at this length."""
        return self._spec.has_long_rope(length if positions is None else int(positions.max()) + 1)

    def _admit(self, contents: Contents, valid: Mask) -> Intake:
        """Decides how a pass will be stored, or raises before anything has changed."""
        count = valid.shape[1]
        if not contents.timeline.length:
            contents.origin = dataclasses.replace(Origin.of_rows(len(valid)), model=identify(self._model))
        drafts, is_prompt = self._classify(count, contents.timeline.length)
        self._check_context(contents, valid[:, : count - drafts])
        quota = self._quota(contents, valid, is_prompt)
        if drafts and quota.is_share:
            quota = unlimited(len(valid), is_prompt)  # the prompt's length is known only after the crop
        self._limits.place(contents, valid, drafts)
        lengths = contents.timeline.live_counts + valid.sum(1)
        following = 0 if self._prompt_lengths is None else int((self._prompt_lengths - lengths).max())
        self._limits.check_pass(contents, valid, drafts, quota, following)
        if drafts == count:  # nothing is cut until the crop
            contents = self._limits.make_room(
                contents, contents.unpacked_bytes(drafts), self._set_aside(contents, valid)
            )
        revocable = min(drafts, (self._expected_drafts or _SHORT_PASS_TOKENS) + 1)
        return Intake(contents, valid, drafts or deferred_tokens(contents, count), quota, revocable)

    def _classify(self, count: int, seen: int) -> tuple[int, bool]:
        """How many of a pass's last tokens wait for a crop, and whether it reads a prompt or makes a reply."""
        if not self.record_past:
            return 0, count > 1 or not seen or self._prompt_lengths is not None
        expected = self._expected_drafts
        if expected is None:
            return min(count, _MOST_DRAFTS), not seen or count > _MOST_DRAFTS
        if not seen or count > 2 * expected + 8:
            return min(count, expected + 1), True
        self._expected_drafts = max(expected, count - 1)  # generate() drafts more while the drafts are good
        return count, False

    def _quota(self, contents: Contents, valid: Mask, is_prompt: bool) -> Quota:
        if self._blueprint.recipe.scorer is None:
            return unlimited(len(valid), is_prompt)
        lengths = contents.timeline.live_counts + valid.sum(1) if self._prompt_lengths is None else self._prompt_lengths
        return self._limits.quota(contents, lengths, is_prompt=is_prompt, set_aside=self._set_aside(contents, valid))

    def _set_aside(self, contents: Contents, valid: Mask) -> int:
        """The bytes that a budget cannot have: the record of padding, and room for the next drafts."""
        drafts = (self._expected_drafts or _SHORT_PASS_TOKENS) + 4 if self.record_past else 0
        return contents.timeline.extended(valid).nbytes + contents.unpacked_bytes(drafts)

    def _check_context(self, contents: Contents, prompt: Mask) -> None:
        limit = self._spec.context_length
        # A reply may run past the limit, as with any cache: stopping it would lose what has been generated.
        if limit is None or prompt.shape[1] <= 1:
            return
        if self._blueprint.is_endless:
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

    def _finish(self, intake: Intake) -> None:
        before = self._contents
        self._contents, self._pending = intake.finish()
        if not self.record_past:
            try:
                self._store_pending()
            except (SpillError, torch.OutOfMemoryError):
                self._contents, self._pending = before, None
                raise
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def _replace(self, contents: Contents) -> None:
        self._contents, self._pending = contents, None
        self._peak_bytes = max(self._peak_bytes, self._bytes)

    def _empty(self, rows: int, tokens: int = 0) -> Contents:
        """Contents for this cache, that spill as it must once each row has this many tokens."""
        contents = Contents(self._blueprint, rows)
        self._limits.place_loaded(contents, tokens)
        return contents

    def _adopt(self, contents: Contents) -> None:
        self._limits.check_size(contents.nbytes, contents)
        self._replace(contents)

    def _store_pending(self) -> None:
        contents, pending = self._contents, self._pending
        contents.check_intact()
        if pending:
            # In place, since a fork for each token would copy every window page, unless a full disk could stop it.
            contents = contents.fork() if contents.may_spill(pending.valid) else contents
            contents.store_pending(pending, self._quota(contents, pending.valid, pending.is_prompt))
            self._replace(contents)

    @torch.no_grad()
    def _observe(self, ids: Tensor, observer: Observer = lambda layer, tokens: None, last_logits: int = 1) -> Tensor:
        """Runs a pass on top of the cache without storing it, and returns the logits of its last tokens."""
        self._store_pending()
        held = np.broadcast_to(self._contents.timeline.live_counts, len(ids))
        positions = (torch.tensor(held)[:, None] + torch.arange(ids.shape[1])).to(ids.device)
        self._observer = observer
        try:
            output = self._model(ids, position_ids=positions, cache=self, use_cache=True, logits_to_keep=last_logits)
        finally:
            self._observer = None
        logits: Tensor = output.logits[:, -last_logits:]
        return logits

    def _take(self, layers: dict[int, LayerTokens], states: States) -> None:
        """Fills an empty cache with an observed prompt, exactly as the pass itself would have."""
        rows, _, _, count, _ = next(iter(layers.values())).keys.shape
        self._prompt_lengths = np.full(rows, count)
        try:
            intake = self._admit(Contents(self._blueprint, rows), np.ones((rows, count), bool))
            for layer, tokens in layers.items():
                intake(layer, tokens if self._blueprint.needs_queries else LayerTokens(tokens.keys, tokens.values))
            self._finish(intake)
            self._contents.states = states
        finally:
            self._prompt_lengths = None
