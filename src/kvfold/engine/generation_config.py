"""Fills in what a request leaves open, from the operator's defaults and the model's `generation_config.json`."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from kvfold.engine.sampler import Processors
from kvfold.engine.sampling_params import OptionError, SamplingParams, check_number, checked_sampling
from kvfold.models.generation import eos_token_ids
from kvfold.utils.errors import InputError, UnsupportedModelError

# llama.cpp's defaults. It truncates first, and applies the temperature last.
_FALLBACK = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_UNTRUNCATED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_BOUNDS = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "min_new_tokens": (0, math.inf),
    "max_new_tokens": (0, math.inf),
}
_WHOLE = "top_k", "min_new_tokens", "max_new_tokens"
# The settings that transformers' logits processors apply, each with the value that turns it off.
_PROCESSOR_SETTINGS = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "min_length": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "remove_invalid_values": False,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "watermarking_config": None,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
_TRUNCATIONS = {"top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# Ways to decode that take more than one pass or row for a token, each with the value that turns it off.
_UNSUPPORTED = {"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "token_healing": False}
_UNSUPPORTED_LISTS = "dola_layers", "force_words_ids", "constraints"

APPLIED_SETTINGS = (*_BOUNDS, *_PROCESSOR_SETTINGS, "stop_strings")
"""The fields of a generation config that this module applies, so that `generate` must not apply them again."""


def check_decoding(config: GenerationConfig | None) -> None:
    """Raise UnsupportedModelError if the settings ask for a way of decoding that only `generate()` has."""
    unsupported = [name for name, off in _UNSUPPORTED.items() if getattr(config, name, None) not in (None, off)]
    for name in unsupported + [name for name in _UNSUPPORTED_LISTS if getattr(config, name, None)]:
        raise UnsupportedModelError(
            f"The model's generation settings have {name}={getattr(config, name)!r:.40}, and kvfold's engine and "
            "commands decode only greedily or by sampling. Remove it from generation_config.json in a copy of the "
            "model's folder, or from model.generation_config."
        )


class GenerationSettings:
    """The defaults for requests. A request's fields come first, then the operator's, then the model's."""

    def __init__(
        self, config: GenerationConfig, eos_ids: list[int], vocabulary: int, sampling: Mapping[str, float]
    ) -> None:
        check_decoding(config)
        self.eos_token_ids, self._vocabulary, self._sampling = eos_ids, vocabulary, sampling
        given = {name: value for name in APPLIED_SETTINGS if (value := getattr(config, name, None)) not in (None, [])}
        self._processed = {
            name: given[name] for name, off in _PROCESSOR_SETTINGS.items() if given.get(name, off) != off
        }
        self._is_greedy = config.do_sample is False
        try:
            for name in given.keys() & _BOUNDS:
                check_number(name, given[name], *_BOUNDS[name], whole=name in _WHOLE)
            self._stops = SamplingParams.of({"stop": given.get("stop_strings")}).stops
            if self._processed:
                trial = self.processors([0], 2)
                for processor in (*trial.before_penalty, *trial.after_penalty, *trial.truncations):
                    processor(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, vocabulary))
        except (OptionError, ValueError, TypeError, IndexError, RuntimeError) as error:
            raise InputError(f"The model's generation_config.json cannot be used: {error}") from error
        self._model = {name: given[name] for name in given.keys() & {*_FALLBACK, "repetition_penalty"}}
        self._has_truncation = _truncates(given) or bool(self._processed.keys() & _TRUNCATIONS)
        self._min_new_tokens: int = given.get("min_new_tokens", 0)
        self.max_new_tokens: int | None = given.get("max_new_tokens") or None

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        sampling: Mapping[str, float | None] | None = None,
    ) -> Self:
        # A model without a head has no generation config, and is refused later.
        config = copy.deepcopy(getattr(model, "generation_config", None) or GenerationConfig())
        if tokenizer is None:
            config.stop_strings = None  # there is no text to find them in
        vocabulary = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
        return cls(config, eos_token_ids(model, tokenizer), vocabulary, checked_sampling(sampling))

    def resolve(self, params: SamplingParams, temperature: float | None = None) -> SamplingParams:
        """Return `params` with every sampling field set. A command's `temperature` counts as the operator's default."""
        requested = {
            name: value for name in (*_FALLBACK, "repetition_penalty") if (value := getattr(params, name)) is not None
        }
        operator = {**self._sampling, **({} if temperature is None else {"temperature": temperature})}
        chosen = operator | requested
        values: dict[str, Any] = {"repetition_penalty": 1.0} | (_UNTRUNCATED if self._has_truncation else _FALLBACK)
        values |= self._model
        if not params.samples_by_default or (self._is_greedy and not _truncates(chosen)):
            values["temperature"] = 0.0
        values |= chosen
        uses_fallback = not (self._has_truncation or {"top_k", "top_p", "min_p"} <= chosen.keys() | self._model)
        if params.has_default_length and params.max_tokens is not None and self.max_new_tokens:
            values["max_tokens"] = max(min(params.max_tokens, self.max_new_tokens), params.min_tokens or 0)
        if params.min_tokens is None:
            longest = values.get("max_tokens", params.max_tokens)
            values["min_tokens"] = self._min_new_tokens if longest is None else min(self._min_new_tokens, longest)
        if params.stop is None and not params.ignore_eos:
            values["stop"] = self._stops
        return dataclasses.replace(params, **values, truncates_first=uses_fallback)

    def processors(self, prompt: Sequence[int], max_new_tokens: int) -> Processors:
        """Return transformers' logits processors for the rarer settings, in its order. They serve one request."""
        if not self._processed:
            return Processors()
        length, ids, eos = len(prompt), torch.tensor([prompt]), self.eos_token_ids
        lib: Any = transformers

        def built(**makers: Any) -> list[Any]:
            return [make(self._processed[name]) for name, make in makers.items() if name in self._processed]

        about_eos = {
            "min_length": lambda least: lib.MinLengthLogitsProcessor(least, eos),
            "exponential_decay_length_penalty": lambda pair: lib.ExponentialDecayLengthPenalty(pair, eos, length),
        }
        return Processors(
            before_penalty=built(
                sequence_bias=lib.SequenceBiasLogitsProcessor,
                encoder_repetition_penalty=lambda penalty: lib.EncoderRepetitionPenaltyLogitsProcessor(penalty, ids),
            ),
            after_penalty=built(
                no_repeat_ngram_size=lib.NoRepeatNGramLogitsProcessor,
                encoder_no_repeat_ngram_size=lambda size: lib.EncoderNoRepeatNGramLogitsProcessor(size, ids),
                bad_words_ids=lambda words: lib.NoBadWordsLogitsProcessor(words, eos or None),
                **(about_eos if eos else {}),
                forced_bos_token_id=lib.ForcedBOSTokenLogitsProcessor,
                forced_eos_token_id=lambda token: lib.ForcedEOSTokenLogitsProcessor(length + max_new_tokens, token),
                remove_invalid_values=lambda _: lib.InfNanRemoveLogitsProcessor(),
                suppress_tokens=lib.SuppressTokensLogitsProcessor,
                begin_suppress_tokens=lambda tokens: lib.SuppressTokensAtBeginLogitsProcessor(tokens, length),
                watermarking_config=lambda config: config.construct_processor(self._vocabulary, "cpu"),
            ),
            truncations=built(
                top_h=lib.TopHLogitsWarper,
                typical_p=lib.TypicalLogitsWarper,
                epsilon_cutoff=lib.EpsilonLogitsWarper,
                eta_cutoff=lib.EtaLogitsWarper,
            ),
        )


def _truncates(settings: Mapping[str, float]) -> bool:
    return settings.get("top_k", 0) > 0 or settings.get("top_p", 1) < 1 or settings.get("min_p", 0) > 0
