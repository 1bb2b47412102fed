"""Drafts that take a forward pass for each token: of a smaller model, or of the model itself on its draft cache."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.limits import unlimited
from kvfold.cache.model_runner import ModelRunner
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.sampler import argmax_rows
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.draft import Candidate, Draft
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.models.loading import ModelLoader, load_tokenizer
from kvfold.models.probe import find_models
from kvfold.models.tokenization.prompts import vocabulary_of
from kvfold.models.weights.formats import SCHEMES
from kvfold.paging.indexing import all_valid
from kvfold.paging.layout import MAX_VERIFIED_TOKENS
from kvfold.utils.errors import Error, InputError

DraftModelOption = torch.nn.Module | str | os.PathLike[str] | None

SOURCE = "model"
_WINDOW_TOKENS = 1024
_ROW_SHARE = 0.1  # what each further token adds to a pass of one


class ModelDrafter(ABC):
    acceptance: float
    """What is expected of it in a new request."""

    def __init__(self, runner: ModelRunner, vocabulary: int) -> None:
        """`vocabulary` is the size of the logits that verify its drafts."""
        self._runner, self._vocabulary = runner, vocabulary
        self._token_seconds = 0.0

    @abstractmethod
    def ready(self, drafts: list[Draft]) -> list[Draft]:
        """Return those of the drafts that it can extend in this step."""

    @abstractmethod
    def _open(self, draft: Draft) -> tuple[list[int], PagedKVCache | None]:
        """Set the draft's `kv_cache`. Return the sampled tokens that it lacks, and any cache to keep those in."""

    @abstractmethod
    def _confidence(self, probability: float) -> float:
        """Return the chance of a token to which it gives this probability."""

    def pass_seconds(self, tokens: int) -> float:
        return self._token_seconds * (1 + _ROW_SHARE * (tokens - 1))

    def rest(self) -> None:
        """Note a step without it. Its estimate falls, so that one slow pass cannot rule it out for good."""
        self._token_seconds *= 0.99

    def guess(self, drafts: list[Draft]) -> list[Candidate]:
        """Run one forward pass, and return a candidate for the next token of each draft."""
        began, batches = time.perf_counter(), []
        sampled: list[tuple[list[int], PagedKVCache | None]] = []
        for draft in drafts:
            sampled.append(([], None) if draft.kv_cache else self._open(draft))
            assert draft.kv_cache is not None
            ids, draft.fed = self._known(sampled[-1][0] + draft.tokens[draft.fed :]), len(draft.tokens)
            valid, budget = all_valid(1, len(ids)), unlimited(1, False)
            batches.append(ForwardBatch(draft.kv_cache, valid, budget, token_ids=ids, deferred=len(ids)))
        ends = list(itertools.accumulate(batch.count for batch in batches))
        logits = self._runner.forward(batches, [end - 1 for end in ends])
        for batch, (sampled_ids, kept_cache) in zip(batches, sampled, strict=True):
            drafting_cache, pending = batch.finish_pass()
            assert pending is not None
            drafting_cache.store_pending(pending, batch.budget)
            if kept_cache:
                kept_cache.store_pending(pending.first(len(sampled_ids)), batch.budget)
        logits = functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)
        candidates = list(map(self._candidate, drafts, logits, argmax_rows(logits)))
        if (tokens := ends[-1]) <= MAX_VERIFIED_TOKENS:
            seconds = (time.perf_counter() - began) / (1 + _ROW_SHARE * (tokens - 1))
            self._token_seconds = 0.8 * (self._token_seconds or seconds) + 0.2 * seconds
        return candidates

    def _known(self, token_ids: list[int]) -> list[int]:
        return token_ids

    def _candidate(self, draft: Draft, logits: Tensor, argmax: int) -> Candidate:
        if argmax < 0:
            raise Error("its logits are not finite")
        token = draft.sequence.sampler.guess(logits, argmax, draft.tokens)
        return Candidate(token, SOURCE, self._confidence(float(logits.softmax(0)[token])))


class SelfDrafter(ModelDrafter):
    acceptance = 0.85

    def ready(self, drafts: list[Draft]) -> list[Draft]:
        return [draft for draft in drafts if draft.sequence.draft_cache]

    def _open(self, draft: Draft) -> tuple[list[int], None]:
        assert draft.sequence.draft_cache is not None
        draft.kv_cache = draft.sequence.draft_cache.kv_cache
        return draft.sequence.ids[-1:], None

    def _confidence(self, probability: float) -> float:
        return (1 + probability) / 2


@dataclass
class _Window:
    kv_cache: PagedKVCache
    fed: int
    """How many of the sequence's tokens it has been given, or has skipped."""


class DraftModel(ModelDrafter):
    """A smaller model, which sees the beginning and the end of a long text. That bounds its cache and its prefill."""

    acceptance = 0.6

    def __init__(self, model: torch.nn.Module, vocabulary: int) -> None:
        kv_config = KVCacheConfig.of(model, Recipe.parse(DEFAULT_RECIPE))
        if kv_config.spec.states:
            raise InputError("A draft model cannot have recurrent layers, since those cannot take a token back.")
        self._kv_config = dataclasses.replace(kv_config, pools=kv_config.make_pools())
        super().__init__(ModelRunner(model, kv_config), vocabulary)
        self._embeddings = vocabulary_of(find_models(model)[0])
        self._length = min(_WINDOW_TOKENS, (kv_config.spec.context_length or _WINDOW_TOKENS) * 3 // 4)
        self._windows: weakref.WeakKeyDictionary[Sequence, _Window] = weakref.WeakKeyDictionary()

    def ready(self, drafts: list[Draft]) -> list[Draft]:
        """At most one sequence prefills its window in a step, so that the others are not held up for long."""
        is_new = [not (draft.kv_cache or self._has_room(draft.sequence)) for draft in drafts]
        first = next((draft for draft, new in zip(drafts, is_new, strict=True) if new), None)
        may_prefill = not any(draft.kv_cache for draft in drafts)
        return [draft for draft, new in zip(drafts, is_new, strict=True) if not new or (draft is first and may_prefill)]

    def forget(self, sequence: Sequence) -> None:
        self._windows.pop(sequence, None)

    def _has_room(self, sequence: Sequence) -> bool:
        window = self._windows.get(sequence)
        return bool(window and 0 < len(sequence.ids) - window.fed <= self._length - window.kv_cache.padding_mask.length)

    def _open(self, draft: Draft) -> tuple[list[int], PagedKVCache]:
        sequence, ids = draft.sequence, draft.sequence.ids
        if self._has_room(sequence):
            window = self._windows.pop(sequence)
            lacking = ids[window.fed :]
        else:
            window, opening = _Window(PagedKVCache(self._kv_config, 1), 0), self._length // 16
            lacking = ids[:opening] + ids[max(len(ids) - self._length // 2, opening) :]
        window.fed, self._windows[sequence], draft.kv_cache = len(ids), window, window.kv_cache.fork()
        if len(self._windows) > MAX_VERIFIED_TOKENS:
            self.forget(next(iter(self._windows)))
        return lacking, window.kv_cache

    def _known(self, token_ids: list[int]) -> list[int]:
        """Models with one vocabulary may still pad their embeddings to different sizes."""
        return [token if token < self._embeddings else 0 for token in token_ids]

    def _confidence(self, probability: float) -> float:
        return math.sqrt(probability)


def load_draft_model(
    given: DraftModelOption, vocabulary: int, tokenizer: PreTrainedTokenizerBase | None, device: torch.device
) -> DraftModel | None:
    """Load it for a model with this vocabulary and tokenizer. Raises InputError if its vocabulary is another."""
    if given is None:
        return None
    if isinstance(given, torch.nn.Module):
        causal_lm, draft_tokenizer = find_models(given)[0], None
        with contextlib.suppress(Error):
            draft_tokenizer = load_tokenizer(causal_lm.name_or_path) if tokenizer and causal_lm.name_or_path else None
        _check_vocabulary((vocabulary, vocabulary_of(causal_lm)), tokenizer, draft_tokenizer)
        return DraftModel(given, vocabulary)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"draft_model must be a model, a hub id or a path, not {type(given).__name__}.")
    loader = ModelLoader.open(os.fspath(given), device=str(device))
    size = loader.source.config.get_text_config(decoder=True).vocab_size
    _check_vocabulary((vocabulary, size), tokenizer, loader.tokenizer)
    if device.type == "cpu" and len(loader.alternatives()) > 1:  # a draft's precision changes no result
        loader = loader.with_weights(SCHEMES["q8"])
    return DraftModel(loader.load(), vocabulary)


def check_draft_vocabulary(name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse another vocabulary before any weights are read."""
    _check_vocabulary((0, 0), tokenizer, load_tokenizer(name))


def _check_vocabulary(
    sizes: tuple[int, int], tokenizer: PreTrainedTokenizerBase | None, other: PreTrainedTokenizerBase | None
) -> None:
    if tokenizer is not None and other is not None:
        if not (differing := len(dict(tokenizer.get_vocab().items() ^ other.get_vocab().items()))):
            return
        problem = f"{differing:,} tokens of their tokenizers differ"
    elif sizes[0] != sizes[1]:
        problem = f"it has {sizes[1]:,} tokens, and the model {sizes[0]:,}"
    else:
        return
    raise InputError(
        f"The draft model has another vocabulary than the model: {problem}. Choose a smaller model of the same family."
    )
