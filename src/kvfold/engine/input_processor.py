"""Validates prompts and sampling parameters, and makes sequences of them."""

import contextlib
import datetime
import numbers
from collections.abc import Callable, Mapping

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.cache.advice import advice
from kvfold.engine.generation_config import GenerationSettings
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.output_decoder import OutputFormat
from kvfold.engine.sampling_params import OptionError, SamplingParams, check_number
from kvfold.engine.sequence import Sequence
from kvfold.engine.structured_output import GrammarCompiler
from kvfold.methods.recipe import Recipe
from kvfold.models.tokenization.prompts import Prompts, vocabulary_of
from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, InputError
from kvfold.utils.sizes import format_size

Predictor = Callable[[list[int], int], float]


class InputProcessor:
    """Any thread may use it.

    A request must fit in `capacity` bytes at one of the `levels`, which only `auto` has several of.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        recipe: Recipe,
        levels: list[KVCacheManager],
        capacity: int,
        predictor: Predictor | None = None,
        *,
        date: datetime.date | str | None = None,
        sampling: Mapping[str, float | None] | None = None,
    ) -> None:
        self.tokenizer, self.capacity = tokenizer, capacity
        self._recipe, self._levels, self._predictor = recipe, levels, predictor
        self.prompts = Prompts(vocabulary_of(model), tokenizer, levels[0].max_model_len, date)
        self._model, self._sampling, self._format = model, sampling, OutputFormat(tokenizer)
        self._settings = self._describe_config(), GenerationSettings.of(model, tokenizer, sampling)
        self._compiler = GrammarCompiler(self._format, self.prompts.vocabulary)

    def warm_up(self) -> None:
        """Prepare for structured output, so that the first such request holds up no other."""
        with contextlib.suppress(InputError):  # that request will be told
            self._compiler.warm_up(self.settings.eos_token_ids)

    def _describe_config(self) -> str:
        return repr(getattr(getattr(self._model, "generation_config", None), "__dict__", None))

    @property
    def settings(self) -> GenerationSettings:
        """The defaults for requests, which follow edits of the model's `generation_config`."""
        if (config := self._describe_config()) != self._settings[0]:
            self._settings = config, GenerationSettings.of(self._model, self.tokenizer, self._sampling)
        return self._settings[1]

    def sequence(self, ids: list[int], continues_text: bool, params: SamplingParams) -> Sequence:
        """Return a new sequence. Raises ContextLengthError or CacheFullError if it could never finish."""
        settings = self.settings
        params = settings.resolve(params)
        kv_manager, prompt, asked = self._levels[0], len(ids), params.max_tokens
        if params.stops and self.tokenizer is None:
            raise OptionError("stop", "stop needs the engine to have a tokenizer.")
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(params, name):
                check_number(name, token, 0, self.prompts.vocabulary - 1)
        room = kv_manager.max_model_len - prompt
        if (least := (params.min_tokens or 0) if asked is None or params.cuts_max_tokens else asked) > room:
            raise ContextLengthError(
                f"The prompt has {prompt:,} tokens and the output may have {least:,}, but the model's context is "
                f"{kv_manager.max_model_len:,}. Shorten the prompt, or lower max_tokens to {room:,}."
            )
        usual = max(settings.max_new_tokens or kv_manager.context_length, least)
        most, longest = min(room, usual if asked is None else asked), -1
        for level in self._levels:
            longest = longest if longest == most else max(longest, level.max_output_len(prompt, self.capacity, most))
        if longest < (least := max(least, asked != 0)):
            remedy = f"Lower max_tokens to {longest:,}, shorten" if longest > 0 else "Shorten"
            fitting = advice(
                kv_manager.kv_config.spec, prompt + least, self.capacity, failed=self._recipe, in_engine=True
            )
            raise CacheFullError(
                f"A prompt of {prompt:,} tokens with an output of {least:,} needs "
                f"{format_size(self.most_bytes(prompt, least))} with {self._recipe}, and all the KV memory is "
                f"{format_size(self.capacity)}. {fitting} {remedy} the prompt, or raise the KV memory."
            )
        sequence = Sequence(ids, params, longest, self._format, settings, self._compiler, continues_text=continues_text)
        if self._predictor:
            length = self._predictor(list(ids), longest)
            if not isinstance(length, numbers.Real) or length != length:
                raise Error(f"The predictor must return a number of tokens, not a {type(length).__name__} like this.")
            sequence.predicted = longest if length > longest else round(max(float(length), 1))
        return sequence

    def most_bytes(self, prompt: int, output: int) -> int:
        return min(level.most_bytes(prompt, output) for level in self._levels)
