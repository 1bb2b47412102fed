"""`Speculator`: chooses each step's drafts, from the grammar, the drafter and a drafting model."""

import dataclasses
import heapq
import numbers
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.draft_cache import DraftCache
from kvfold.cache.model_runner import ModelRunner
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.sizing import SizeModel
from kvfold.cache.verification import longest_unchanged_text, why_no_drafts
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.costs import StepCosts, StepPlan
from kvfold.engine.speculation.draft import Acceptance, Candidate, Draft
from kvfold.engine.speculation.model_drafters import (
    SOURCE,
    DraftModel,
    DraftModelOption,
    ModelDrafter,
    SelfDrafter,
    load_draft_model,
)
from kvfold.engine.speculation.options import DraftConfig
from kvfold.methods.drafts.base import DraftRequest
from kvfold.models.probe import find_models
from kvfold.models.tokenization.prompts import vocabulary_of
from kvfold.models.weights.quantized import is_quantized
from kvfold.paging.budget import TokenBudget
from kvfold.paging.layout import MAX_VERIFIED_TOKENS
from kvfold.utils.errors import RecipeError, forget_frames

_FORCED_CONFIDENCE = 0.99
_LEAST_GAIN = 0.1  # in expected tokens, however cheap a draft seems
_MODELS_LEAD = 0.75  # a free guess goes before a model's if it has this share of the model's chance


@dataclass(frozen=True)
class DecodeStep:
    """What a step would run without drafts. The `sequences` are the rows of `kv_cache`."""

    sequences: list[Sequence]
    kv_cache: PagedKVCache
    budget: TokenBudget
    room: int
    """The most drafted tokens, in all rows together."""
    has_pending_prefills: bool
    """Whether other requests wait, or are still prefilling."""
    longest_text: int
    """No sequence may grow past it in this step."""
    is_native: bool
    has_room: Callable[[int, int], bool]
    """Whether the memory can take this many drafted tokens in each row, and this many more bytes."""


@dataclass
class _RequestState:
    request: DraftRequest | None
    """None if there is no drafter, or once it has failed."""
    acceptance: Acceptance = field(default_factory=Acceptance)
    may_use_model: bool = True


class Speculator:
    """A draft grows for as long as its next token raises the step's expected tokens a second."""

    def __init__(
        self,
        model: torch.nn.Module,
        kv_config: KVCacheConfig,
        config: DraftConfig,
        draft_model: DraftModel | None,
        *,
        shares_replies: bool,
    ) -> None:
        causal_lm, recipe = find_models(model)[0], kv_config.recipe
        self._may_change_bits = config.is_requested(draft_model) or bool(recipe.draft_cache_tokens)
        self._drafter, self._shares_replies, self._vocabulary = config.drafter, shares_replies, vocabulary_of(causal_lm)
        self._has_quantized_weights, self._size_model = is_quantized(causal_lm), SizeModel.of_spec(kv_config.spec)
        self._draft_model = draft_model
        self._model_drafter: ModelDrafter | None = self._draft_model
        self._runner = None
        if recipe.draft_cache_tokens and config.drafter and not self._draft_model:
            self._runner = ModelRunner(model, dataclasses.replace(kv_config, pools=None))
            self._model_drafter = SelfDrafter(self._runner, self._vocabulary)
        self.costs = StepCosts()
        self._shared: dict[str, Any] = {}
        self._states: weakref.WeakKeyDictionary[Sequence, _RequestState] = weakref.WeakKeyDictionary()

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        kv_config: KVCacheConfig,
        config: DraftConfig,
        draft_model: DraftModelOption = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        shares_replies: bool = True,
    ) -> Self | None:
        """Return None if nobody drafts. Raises RecipeError for drafts that were named, and that cannot be verified."""
        if not config.drafter and draft_model is None:
            return None
        if config.is_requested(draft_model) and (reason := why_no_drafts(kv_config)):
            raise RecipeError(f"There can be no drafts with {kv_config.recipe}: {reason}. Leave out the draft options.")
        causal_lm = find_models(model)[0]
        loaded = load_draft_model(draft_model, vocabulary_of(causal_lm), tokenizer, causal_lm.device)
        return cls(model, kv_config, config, loaded, shares_replies=shares_replies)

    def refresh(self) -> None:
        """Follow changes to the model."""
        if self._runner:
            self._runner.refresh()

    def propose(self, step: DecodeStep) -> list[Draft]:
        """Return a draft for each sequence, which may be empty. It gives or takes the sequences' draft caches."""
        limits = self._limits(step)
        drafts = [
            Draft(seq, limit, self._state(seq).acceptance) for seq, limit in zip(step.sequences, limits, strict=True)
        ]
        plan = StepPlan(self.costs, [draft.cached_len for draft in drafts], step.room)
        refilled, missing_bytes = self._choose_draft_caches(step, drafts, plan) if self._runner else ([], 0)
        if self._model_drafter and self.costs.is_measured:
            self._extend_by_model(self._model_drafter, drafts, plan)
        self._extend_freely(drafts, plan, lambda draft: 0)
        longest = max(len(draft.tokens) for draft in drafts)
        if longest and not step.has_room(longest, missing_bytes):
            for draft in drafts:
                draft.tokens.clear()
        for seq in refilled:
            seq.draft_cache = seq.draft_cache or DraftCache(step.kv_cache.kv_config)
        return drafts

    def observe(self, drafts: list[Draft], seconds: float | None) -> None:
        """Take a step's drafts after their `verify`, and the seconds of its pass unless that held a prefill too."""
        if seconds is not None:
            self.costs.add([draft.cached_len for draft in drafts], [len(draft.tokens) for draft in drafts], seconds)
        for draft in drafts:
            if draft_cache := draft.sequence.draft_cache:
                draft_cache.settle(len(draft.tokens) - draft.accepted, draft.sequence.cached_len)

    def finish(self, sequence: Sequence) -> None:
        if self._draft_model:
            self._draft_model.forget(sequence)
        if (state := self._states.pop(sequence, None)) and state.request and self._drafter:
            try:
                self._drafter.finish(state.request)
            except Exception as error:
                _warn(f"The drafter {self._drafter.name}", error)

    def _state(self, seq: Sequence) -> _RequestState:
        if (state := self._states.get(seq)) is None:
            shared = self._shared if self._shares_replies and seq.options.cache_prompt else {}
            request = DraftRequest(seq.ids, seq.prompt_len, seq.salt, shared) if self._drafter else None
            state = self._states[seq] = _RequestState(request)
        return state

    def _limits(self, step: DecodeStep) -> list[int]:
        """Return the most tokens that each sequence may draft."""
        kv_config, longest = step.kv_cache.kv_config, step.longest_text
        if why_no_drafts(kv_config):
            longest = 0
        elif not self._may_change_bits:
            unchanged = longest_unchanged_text(
                kv_config, is_native=step.is_native, has_quantized_weights=self._has_quantized_weights
            )
            # Drafts would change which tokens share a large pass, in which sums are rounded otherwise.
            is_large = step.has_pending_prefills or len(step.sequences) > MAX_VERIFIED_TOKENS
            longest = 0 if is_large else min(longest, unchanged)
        if not longest or step.room <= 0:
            return [0] * len(step.sequences)
        # Drafts stop where a decode step would quantise or evict, since the later ones would not see that.
        return [
            min(steady, longest - len(seq.ids) - 1, seq.max_output - seq.output_len - 1) if seq.may_draft else 0
            for seq, steady in zip(step.sequences, step.kv_cache.steady_steps(step.budget).tolist(), strict=True)
        ]

    def _choose_draft_caches(self, step: DecodeStep, drafts: list[Draft], plan: StepPlan) -> tuple[list[Sequence], int]:
        """Return the sequences whose draft caches this step fills, and the bytes that adds. Others lose theirs."""
        assert self._model_drafter is not None
        refilled, missing_bytes, recipe = [], 0, step.kv_cache.kv_config.recipe
        paying = self._paying(self._model_drafter, drafts, plan)
        for draft in drafts:
            seq = draft.sequence
            size = self._size_model.draft_cache_bytes(recipe, seq.cached_len) if draft in paying else 0
            missing = size - (seq.draft_cache.nbytes if seq.draft_cache else 0)
            if size and step.has_room(0, missing_bytes + missing):
                refilled.append(seq)
                missing_bytes += missing
            else:
                seq.draft_cache = None
        return refilled, missing_bytes

    def _paying(self, model: ModelDrafter, drafts: list[Draft], plan: StepPlan) -> list[Draft]:
        """Return the drafts for which one more pass of the model is expected to pay."""
        paying: list[Draft] = []
        tokens = seconds = 0.0
        for draft in drafts:
            gain = draft.chance * draft.acceptance.chance(SOURCE, model.acceptance)
            cost = plan.draft_seconds(draft.cached_len)
            may_grow = draft.is_open and len(paying) < plan.room and self._state(draft.sequence).may_use_model
            if may_grow and plan.pays(gain, cost):
                paying.append(draft)
                tokens, seconds = tokens + gain, seconds + cost
        return paying if plan.pays(tokens, seconds + model.pass_seconds(len(paying))) else []

    def _extend_by_model(self, model: ModelDrafter, drafts: list[Draft], plan: StepPlan) -> None:
        def least_chance(draft: Draft) -> float:
            return _MODELS_LEAD * draft.acceptance.chance(SOURCE, model.acceptance)

        self._extend_freely(drafts, plan, least_chance)
        while due := self._paying(model, model.ready(drafts), plan):
            try:
                candidates = model.guess(due)
            except Exception as error:
                _warn("The drafting model", error)
                for draft in due:
                    self._state(draft.sequence).may_use_model = False
                return
            plan.add(0, model.pass_seconds(len(due)))
            for draft, candidate in zip(due, candidates, strict=True):
                self._append(draft, candidate.token, draft.weigh(candidate), plan)
            self._extend_freely(due, plan, least_chance)
        if not any(draft.kv_cache for draft in drafts):
            model.rest()
            for draft in drafts:
                draft.acceptance.fade(SOURCE)

    def _extend_freely(self, drafts: list[Draft], plan: StepPlan, least_chance: Callable[[Draft], float]) -> None:
        """Add the guesses that need no model, the most promising of all sequences' first."""
        offers: list[tuple[float, int, int, float]] = []

        def offer(index: int) -> None:
            draft = drafts[index]
            if not (draft.is_open and plan.room > 0 and plan.pays(draft.chance, plan.draft_seconds(draft.cached_len))):
                return
            if (candidate := self._free_candidate(draft)) and (chance := draft.weigh(candidate)) >= least_chance(draft):
                heapq.heappush(offers, (-draft.chance * chance, index, candidate.token, chance))

        for index in range(len(drafts)):
            offer(index)
        while offers:
            _, index, token, chance = heapq.heappop(offers)
            if self._append(drafts[index], token, chance, plan):
                offer(index)

    def _append(self, draft: Draft, token: int, chance: float, plan: StepPlan) -> bool:
        gain, seconds = draft.chance * chance, plan.draft_seconds(draft.cached_len)
        if plan.room <= 0 or gain < _LEAST_GAIN or not plan.pays(gain, seconds) or not draft.append(token, chance):
            draft.close()
            return False
        plan.add(gain, seconds)
        plan.room -= 1
        return True

    def _free_candidate(self, draft: Draft) -> Candidate | None:
        if (forced := draft.forced_token()) is not None:
            return Candidate(forced, "grammar", _FORCED_CONFIDENCE)
        state = self._state(draft.sequence)
        if not (self._drafter and state.request):
            return None
        try:
            if (guess := self._drafter.guess(state.request, tuple(draft.tokens))) is None:
                return None
            token, confidence = guess
            if not (isinstance(token, numbers.Integral) and 0 <= token < self._vocabulary and 0 <= confidence <= 1):
                raise ValueError(f"guess() must return None, or a token id and a chance from 0 to 1, not {guess!r:.60}")
        except Exception as error:
            _warn(f"The drafter {self._drafter.name}", error)
            state.request = None
            return None
        return Candidate(int(token), "drafter", float(confidence))


def _warn(subject: str, error: Exception) -> None:
    forget_frames(error)
    warnings.warn(
        f"{subject} has failed, so the request goes on without it: {error!r:.300}", RuntimeWarning, stacklevel=1
    )


def room_for_drafts(decodes: int, prefilled: int) -> int:
    """Return how many drafted tokens a step may take. They never move it from the few rows' kernel to the other."""
    tokens = decodes + prefilled
    return MAX_VERIFIED_TOKENS - tokens if tokens <= MAX_VERIFIED_TOKENS else MAX_VERIFIED_TOKENS
