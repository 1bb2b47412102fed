"""A request's sampling parameters, and their validation."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from kvfold.utils.errors import InputError, suggest

MOST_LOGPROBS = 20
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1000

_INTEGERS = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MOST_LOGPROBS),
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
_INTERNAL = "samples_by_default", "has_default_length", "truncates_first"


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


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """docs/serving.md describes each field. `GenerationSettings.resolve` fills in sampling fields that are None."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: bool = False
    cache_salt: str | bytes | None = None

    samples_by_default: bool = False
    """Whether a request without a temperature samples, as in OpenAI's API. `Engine`'s requests are greedy."""
    has_default_length: bool = False
    """Whether `max_tokens` is only the API's default, which the model's `max_new_tokens` may lower."""
    truncates_first: bool = False
    """Whether the temperature comes after top-k, top-p and min-p, as in llama.cpp, and not before."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Validate a user's options, in which None stands for the default. Raises OptionError."""
        known = [option.name for option in fields(cls) if option.name not in _INTERNAL]
        for name in given.keys() - known:
            raise OptionError(name, f"There is no option '{name}'. {suggest(name, known)}")
        params = cls(**{name: value for name, value in given.items() if value is not None})
        params._check()
        return params

    def _check(self) -> None:
        for name, bounds in (_INTEGERS | _NUMBERS).items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, *bounds, whole=name in _INTEGERS)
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
