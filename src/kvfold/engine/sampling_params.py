"""A request's sampling parameters, and their validation."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from kvfold.utils.errors import InputError, suggest
from kvfold.utils.json_values import checked_json, parsed_object

MOST_LOGPROBS = 20
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1000
MOST_SCHEMA_CHARACTERS = 256 << 10
"""For a JSON schema, for a list of choices, and for the schemas of all enforced tools together."""
MOST_GRAMMAR_CHARACTERS = 32 << 10
CONSTRAINTS = "json_schema", "regex", "choice", "grammar"
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"

_INTEGERS = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MOST_LOGPROBS),
    "repetition_window": (0, 2**31),
    "thinking_budget": (0, math.inf),
}
_NUMBERS = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
DEFAULTABLE_OPTIONS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
"""The options for which an operator can set the default."""
_FLAGS = "skip_special_tokens", "include_stop_str_in_output", "cache_prompt"
_INTERNAL = {"samples_by_default", "has_default_length", "cuts_max_tokens", "truncates_first"}
_INTERNAL |= {"tools", "tool_choice", "parallel_tool_calls"}  # `split_options` sets these, along with the chat's


class OptionError(InputError):
    """An invalid option. The server reports its name, `option`, as the error's `param`."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


def check_number(name: str, value: Any, least: float, most: float = math.inf, *, whole: bool = True) -> None:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise OptionError(name, f"{name} must be a {'whole ' * whole}number {span}, not {value!r:.40}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise OptionError(name, f"{name} must be true or false, not {value!r:.40}.")


def check_effort(effort: object) -> None:
    if effort not in (None, *EFFORTS):
        raise OptionError("reasoning_effort", f"reasoning_effort must be one of {', '.join(EFFORTS)}.")


def _check_size(name: str, text: str, most: int) -> None:
    if len(text) > most:
        raise OptionError(name, f"{name} has {len(text):,} characters, and the limit for enforcing it is {most:,}.")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The HTTP API's options. `GenerationSettings.resolve` fills in sampling fields that are None."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    repetition_window: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    thinking_budget: int | None = None
    logprobs: int | None = None
    """How many alternatives come with each token's log-probability."""
    prompt_logprobs: bool = False
    cache_salt: str | bytes | None = None
    cache_prompt: bool = True

    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    tools: Sequence[Mapping[str, Any]] = ()
    """Those that the reply may call, each with its `name`, its `parameters` and whether it is `strict`."""
    tool_choice: str = "auto"
    """ "auto", "none" or "required"."""
    parallel_tool_calls: bool = True

    samples_by_default: bool = False
    """Whether a request without a temperature samples, as in OpenAI's API. `Engine`'s requests are greedy."""
    has_default_length: bool = False
    """Whether `max_tokens` is only the API's default, which the model's `max_new_tokens` may lower."""
    cuts_max_tokens: bool = False
    """Whether a `max_tokens` past the context or the pool is lowered, and not refused. Clients send fixed ones."""
    truncates_first: bool = False
    """Whether the temperature comes after top-k, top-p and min-p, as in llama.cpp, and not before."""

    @classmethod
    def of(cls, given: Mapping[str, Any], also_known: Collection[str] = ()) -> Self:
        """Validate a user's options, in which None stands for the default. Raises OptionError."""
        known = [option.name for option in fields(cls) if option.name not in _INTERNAL]
        for name in given.keys() - known:
            raise OptionError(name, f"There is no option '{name}'. {suggest(name, [*known, *also_known])}")
        values = {name: value for name, value in given.items() if value is not None}
        if "json_schema" in values:
            values["json_schema"] = parsed_object(values["json_schema"], "json_schema")
        params = cls(**values)
        params._check()
        params._check_constraint()
        return params

    def with_tools(self, tools: Sequence[Mapping[str, Any]], choice: str, *, is_parallel: bool) -> Self:
        params = dataclasses.replace(self, tools=tools, tool_choice=choice, parallel_tool_calls=is_parallel)
        if params.may_call and params.needs_grammar:
            _check_size("tools", checked_json([tool["parameters"] for tool in tools], "tools"), MOST_SCHEMA_CHARACTERS)
        return params

    def _check(self) -> None:
        for name, bounds in (_INTEGERS | _NUMBERS).items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, *bounds, whole=name in _INTEGERS)
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        if not isinstance(self.stop_token_ids, list | tuple) or len(self.stop_token_ids) > MOST_STOPS:
            raise OptionError("stop_token_ids", f"stop_token_ids must be a list of up to {MOST_STOPS} token ids.")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise OptionError("min_tokens", f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}).")
        if not isinstance(self.logit_bias, Mapping):
            raise OptionError("logit_bias", "logit_bias must map token ids to numbers.")
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100, whole=False)
        if (
            not isinstance(self.stop, Sequence | None)
            or len(self.stops) > MOST_STOPS
            or not all(isinstance(stop, str) and len(stop) <= MOST_STOP_CHARACTERS for stop in self.stops)
        ):
            raise OptionError(
                "stop", f"stop must be up to {MOST_STOPS} texts of at most {MOST_STOP_CHARACTERS} characters."
            )

    def _check_constraint(self) -> None:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise OptionError(given[1], f"A reply can keep to only one of {' and '.join(given)}.")
        for name in given:
            value, is_text = getattr(self, name), name in ("regex", "grammar")
            if is_text and not (isinstance(value, str) and value):
                raise OptionError(name, f"{name} must be a text that is not empty.")
            is_texts = isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value)
            if name == "choice" and not is_texts:
                raise OptionError(name, "choice must be a list of one or more texts.")
            _check_size(name, checked_json(value, name), MOST_GRAMMAR_CHARACTERS if is_text else MOST_SCHEMA_CHARACTERS)

    @property
    def constraint_name(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def needs_grammar(self) -> bool:
        has_strict_tool = self.may_call and any(tool["strict"] for tool in self.tools)
        return bool(self.constraint_name) or self.tool_choice == "required" or has_strict_tool

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop != ""]


def checked_sampling(sampling: Mapping[str, float | None] | None) -> dict[str, float]:
    """Validate an operator's defaults for requests, and return those that are set."""
    if not isinstance(sampling, Mapping | None):
        raise InputError('sampling must be a mapping, such as {"top_k": 20}.')
    given = {name: value for name, value in (sampling or {}).items() if value is not None}
    for name in given.keys() - DEFAULTABLE_OPTIONS:
        raise OptionError(name, f"sampling has no setting '{name}'. {suggest(str(name), DEFAULTABLE_OPTIONS)}")
    SamplingParams.of(given)
    return given
