"""Compiles a request's constraint with llguidance, and says at each step which tokens keep to it."""

import functools
import threading
import weakref
from collections.abc import Sequence

import llguidance
import llguidance.hf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvfold.engine.grammar import reply_grammar
from kvfold.engine.output_decoder import OutputFormat
from kvfold.engine.sampling_params import OptionError, SamplingParams
from kvfold.models.tokenization.reasoning import HarmonyParser, TagParser
from kvfold.models.tokenization.vocabulary import is_mistral_common
from kvfold.utils.errors import InputError

_CACHED_GRAMMARS = 32
# The other limits are llguidance's own. They bound a compilation to some seconds, and a step to some 20 ms.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

_vocabularies: "weakref.WeakKeyDictionary[PreTrainedTokenizerBase, dict[object, llguidance.LLTokenizer]]"
_vocabularies, _vocabularies_lock = weakref.WeakKeyDictionary(), threading.Lock()


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        """Whether the output is valid, and nothing may follow it."""
        return self._matcher.is_stopped()

    def allowed(self, logits: Tensor) -> Tensor:
        """Return a mask like `logits` of the tokens that may come next."""
        bias = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return torch.from_numpy(bias[: len(logits)] > 0).to(logits.device)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def forced_token(self) -> int | None:
        """Return the next token if the grammar leaves no choice."""
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def try_advance(self, token: int) -> bool:
        """Advance if the token is allowed, and return whether it was."""
        return bool(self._matcher.try_consume_tokens([token]))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The reply cannot keep to its schema or grammar: {self._matcher.get_error():.300}")


class GrammarCompiler:
    """Any thread may use it. llguidance compiles without the GIL, so the engine's steps go on meanwhile."""

    def __init__(self, output_format: OutputFormat, vocabulary: int) -> None:
        self._format, self._size = output_format, vocabulary
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(functools.partial(_compile, output_format, vocabulary))

    def warm_up(self, eos_ids: Sequence[int]) -> None:
        """Index the vocabulary, which takes up to a second, and would otherwise hold up the first request's steps."""
        _vocabulary(self._format, self._size, tuple(eos_ids))

    def constraint(
        self, params: SamplingParams, reasoning: HarmonyParser | TagParser | None, eos_ids: Sequence[int]
    ) -> Constraint:
        """Raises OptionError for a schema or a grammar that is invalid, unsupported or too complex."""

        def compiled(params: SamplingParams, loose_tools: Sequence[str] = ()) -> llguidance.LLMatcher:
            return self._compiled(reply_grammar(params, self._format, reasoning, loose_tools), tuple(eos_ids))

        matcher = compiled(params)
        if matcher.is_error() and (loose_tools := [tool["name"] for tool in params.tools if not tool["strict"]]):
            matcher = compiled(params, loose_tools)
        if matcher.is_error():
            option = params.constraint_name or "tools"
            subject = f"{option} or a tool's schema" if params.constraint_name and params.may_call else option
            error = matcher.get_error().strip()
            reason = "it is too large or too complex for llguidance." if error.startswith("panic") else error
            raise OptionError(option, f"{subject} cannot be enforced: {reason:.500}")
        return Constraint(matcher.deep_copy())


def _compile(output_format: OutputFormat, size: int, grammar: str, eos_ids: tuple[int, ...]) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(_vocabulary(output_format, size, eos_ids), grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # shows a grammar that allows nothing, and does the slowest mask outside the steps
    return matcher


def _vocabulary(output_format: OutputFormat, size: int, eos_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
    if (tokenizer := output_format.tokenizer) is None:
        raise InputError("Tools and structured output need the engine to have a tokenizer.")
    with _vocabularies_lock:
        built, key = _vocabularies.setdefault(tokenizer, {}), (max(size, len(tokenizer)), eos_ids)
        if key not in built:
            built[key] = _build_vocabulary(tokenizer, *key)
        return built[key]


def _build_vocabulary(
    tokenizer: PreTrainedTokenizerBase, size: int, eos_ids: tuple[int, ...]
) -> llguidance.LLTokenizer:
    try:
        if not is_mistral_common(tokenizer):
            return llguidance.hf.from_tokenizer(tokenizer, size, list(eos_ids) or None)  # type: ignore[arg-type]
        from mistral_common.guidance.tokenizer import from_mistral_tokenizer

        return from_mistral_tokenizer(tokenizer.tokenizer)
    except (ValueError, TypeError) as error:
        raise InputError(f"This model's tokenizer does not allow structured output: {error!s:.300}") from None
