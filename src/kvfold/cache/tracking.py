"""The part of `Cache` that answers the model's hooks: it keeps the cache true to its text and its recipe."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from kvfold.cache.contents import Contents
from kvfold.cache.driver import Driver
from kvfold.cache.limits import Limits
from kvfold.cache.prefix import cut_to_prefix, match_prefix
from kvfold.cache.replay import Requests, find_requests, replay_scores
from kvfold.cache.restart import last_tokens, whole_text_arguments
from kvfold.cache.timeline import LIVE
from kvfold.cache.token_log import are_ids
from kvfold.errors import InputError, RecipeError
from kvfold.eviction import KVzip
from kvfold.eviction.budget import Quota
from kvfold.eviction.evictor import EvictingHeads
from kvfold.models.fingerprint import identify
from kvfold.models.hooks import Arguments
from kvfold.models.probe import find_models
from kvfold.pages.indexing import Indices, Mask

# kvzip is meant for documents. It spares a prompt's last tokens, and lets short turns gather.
_QUESTION_TOKENS = 64
_MIN_ZIPPED_TOKENS = 128
_PROTECTED_SCORE = 2  # above any attention weight


@dataclass(frozen=True)
class _StandIn:
    """A fork runs this pass in its parent's place, so that the parent changes only if all goes well."""

    parent: "TrackingCache"
    new_tokens: int
    zips: bool


class TrackingCache(Driver):
    _per_prompt = False
    _stand_in: _StandIn | None = None
    _zips_later = False
    """Whether it is a fork that gathers a prompt's chunks for kvzip."""

    def fork(self) -> Self:
        """An independent cache with the same tokens. The two share their pages until one writes to them."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), layers=[copy.copy(layer) for layer in self.layers])
        other._pass = other._announced = other._stand_in = other._hooks_at_check = None
        other._contents = self._contents.fork()
        other._peak_bytes = other._bytes
        return other

    def _for_generation(self) -> Self:
        self._hooks_at_check = None
        return self.fork() if self._per_prompt else self

    def _keep_common_prefix(self, keys: Indices, mask: Mask, reusable: int) -> None:
        self._store_pending()
        contents, current = self._contents, identify(self._model)
        rows, shared = match_prefix(contents, keys, mask)
        if keys.shape[1] <= contents.timeline.length and 2 * shared < keys.shape[1] and not self._per_prompt:
            raise InputError(
                f"The cache holds {contents.timeline.length:,} tokens of a text that this prompt of {keys.shape[1]:,} "
                "does not continue. Pass the whole text, and not only its new tokens. For another text, use a new "
                "cache or reset(), and in a pipeline Cache(model, recipe, per_prompt=True)."
            )
        shared = min(shared, reusable, keys.shape[1] - 1)  # the last token is needed for its logits
        if contents.origin.model and contents.origin.model.content != current.content:
            shared = 0
        if shared and (prefix := cut_to_prefix(contents, rows, shared)):
            self._accept_model(prefix, current)
            self._replace(self._limits.make_room(prefix, 0, prefix.timeline.nbytes))
        else:
            self._empty_out()

    def _empty_out(self) -> None:
        """As `reset`, but it keeps the peak and what `generate` has set up."""
        if self._ladder:
            self._stand_at(self._ladder.stages[0])
        self._replace(Contents(self._blueprint, rows=1))

    @contextlib.contextmanager
    def _reading_prompt(self, tokens: int) -> Iterator[Self]:
        if not self._is_zip_due(tokens):
            yield self
            return
        yield (uncut := self._fork_for_zip())
        uncut._zip_latest(self._limits)
        self._take_over(uncut)

    def _before_forward(self, keys: Indices, arguments: Arguments) -> Arguments:
        if self._observer:
            return arguments
        restarts, cache = self._needs_restart(keys, arguments), self
        if restarts:
            cache = self.fork()
            cache._store_pending()
            whole = whole_text_arguments(cache._contents, keys, arguments)
            cache._empty_out()
            arguments = arguments | whole
        text = arguments["input_ids"].cpu().numpy() if restarts else keys
        if zips := cache._is_zip_due(text.shape[1]):
            cache = cache._fork_for_zip()
        if (zips or self._zips_later) and not are_ids(text).all():
            raise RecipeError("kvzip has the model repeat the text, so it needs input_ids, and not inputs_embeds.")
        cache._token_keys = text
        if cache is self:
            return arguments
        cache._stand_in = _StandIn(self, keys.shape[1], zips)
        return {name: cache if value is self else value for name, value in arguments.items()}

    def _after_forward(self, output: Any) -> Any:
        stand_in, self._stand_in = self._stand_in, None
        if stand_in is None:
            return output
        if stand_in.zips:
            self._zip_latest(stand_in.parent._limits)
        stand_in.parent._take_over(self)
        output = tree_map(lambda leaf: stand_in.parent if leaf is self else leaf, output)
        return last_tokens(output, self.get_seq_length(), stand_in.new_tokens)

    def _take_over(self, fork: Self) -> None:
        if self._ladder:
            self._stand_at(fork._blueprint)
        self._limits.check_size(fork._bytes, fork._contents)
        self._contents, self._pending, self._assisted_begins = fork._contents, fork._pending, False
        self._peak_bytes = max(self._peak_bytes, fork._peak_bytes)

    def _needs_restart(self, keys: Indices, arguments: Arguments) -> bool:
        seen, mask, positions = self.get_seq_length(), arguments.get("attention_mask"), arguments.get("position_ids")
        if not self._spec.needs_restart or not seen:
            return False
        # Otherwise the pass starts over by itself, or is refused for its shape.
        continues = (
            len(keys) % self._contents.timeline.rows == 0
            and (mask is None or (mask.ndim == 2 and mask.shape[1] >= seen + keys.shape[1]))
            and (positions is None or keys.shape[1] == 1 or bool(positions[:, 0].any()))
        )
        return continues and self._is_long(seen + keys.shape[1], positions) != self._contents.origin.has_long_rope

    def _is_zip_due(self, tokens: int) -> bool:
        """Whether kvzip compresses after a prompt of so many more tokens."""
        if not isinstance(self._blueprint.recipe.scorer, KVzip) or self._zips_later:
            return False
        is_due = not self.get_seq_length() or (
            tokens > 1 and int(self._unzipped().max()) + tokens >= _MIN_ZIPPED_TOKENS + _QUESTION_TOKENS
        )
        if self.record_past and (not self.get_seq_length() or self._assisted_begins):
            raise RecipeError("kvzip cannot compress a prompt that comes with drafts. Leave out assisted decoding.")
        return is_due and not self.record_past

    def _fork_for_zip(self) -> Self:
        """The whole cache has to exist before kvzip can cut it, so `max_bytes` applies only afterwards."""
        uncut = self.fork()
        uncut._limits, uncut._zips_later = Limits(self._blueprint.recipe, None), True
        return uncut

    def _unzipped(self) -> Indices:
        """For each row, the tokens since the last cut. They are those whose positions are not written down."""
        counts = [
            heads.keys.length - (heads.written_positions.length if heads.written_positions else 0)
            for heads in self._contents.groups
        ]
        unzipped: Indices = np.min([count.reshape(self._contents.timeline.rows, -1).min(1) for count in counts], axis=0)
        return unzipped

    @torch.no_grad()
    def _zip_latest(self, limits: Limits) -> None:
        contents, whole = self._contents, find_models(self._model)[0]
        keys, live = contents.origin.token_keys(contents.timeline.length), contents.timeline.all_marks() == LIVE
        is_latest = live[:, ::-1].cumsum(1)[:, ::-1] <= self._unzipped()[:, None]
        ids = torch.from_numpy(np.where(are_ids(keys), keys, 0)).to(whole.device)
        requests = find_requests(whole.name_or_path or "", None)
        self._zip(ids, live & is_latest & are_ids(keys), limits, requests, question_tokens=_QUESTION_TOKENS)

    def _zip(
        self,
        ids: Tensor,
        valid: Mask,
        limits: Limits,
        requests: Requests,
        replays: dict[int, list[Tensor]] | None = None,
        *,
        question_tokens: int = 0,
    ) -> None:
        """Cuts the `valid` tokens, which are each row's last. `replays` remembers each row's scores.

        The last `question_tokens` stay, as far as they take no more than half of the share.
        """
        scorer, contents = self._blueprint.recipe.scorer, self._contents
        assert isinstance(scorer, KVzip)
        lengths = contents.timeline.live_counts
        quota = limits.scorer_quota(scorer, contents, lengths, is_prompt=True, set_aside=contents.timeline.nbytes)
        # Earlier text has no scores left to compete with, so it stays, and the new text gets a share of its own.
        added = valid.sum(1)
        earlier = np.max([heads.stored.reshape(len(added), -1).mean(1) for heads in contents.groups], axis=0) - added
        new_share = quota.budgets * added / np.maximum(lengths, 1)
        with_share = np.maximum(earlier, 0) + new_share
        quota = Quota(with_share if quota.is_share else np.maximum(with_share, quota.budgets), True, quota.is_share)
        for row in np.flatnonzero((quota.budgets < lengths) & valid.any(1)).tolist():
            alone = self.fork()
            alone._contents = contents.select(np.array([row]))
            scores = (replays or {}).get(row) or replay_scores(
                scorer, alone._contents, alone._observe, ids[row, valid[row].tolist()], requests
            )
            if replays is not None:
                replays[row] = scores
            del alone  # so that the pages are cut in place
            for heads, group_scores in zip(contents.groups, scores, strict=True):
                assert isinstance(heads, EvictingHeads)
                if spared := int(min(question_tokens, new_share[row] / 2)):
                    group_scores[:, -spared:] = _PROTECTED_SCORE
                heads.cut_by_replay(row, group_scores, quota)
