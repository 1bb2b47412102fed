"""A policy's name and options, as one string that means the same in the server and in the simulator."""

import dataclasses
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, Self

from kvfold.utils.errors import InputError, suggest
from kvfold.utils.options import parse_options, split_call

DEFAULT_POLICY = "paced"

_COMMON = ("max_running", "chunk_tokens")
_SEGMENTED = (*_COMMON, "max_wait", "segments", "boundaries")
OPTIONS = {
    "prefill-first": (*_COMMON, "batch_tokens"),
    "chunked": _COMMON,
    "wait": (*_SEGMENTED, "thresholds", "predictor"),
    "nested-wait": (*_SEGMENTED, "thresholds", "risk"),
    "nested-wait-capped": (*_SEGMENTED, "cap", "margin", "waits"),
    "paced": (*_COMMON, "max_wait", "fill"),
}
_MOST_COUNT = 1 << 24
_MOST_SEGMENTS = 100
_RANGES = {"max_wait": (0, 1e9), "risk": (1e-12, 1), "margin": (0, 1), "fill": (0.01, 2)}


@dataclass(frozen=True)
class PolicyConfig:
    """docs/research/scheduling.md describes each option. For an option that is None, the policy chooses the value."""

    name: str
    max_running: int | None = None
    chunk_tokens: int | None = None
    batch_tokens: int = 4096
    max_wait: float | None = None
    segments: int | None = None
    boundaries: tuple[int, ...] | None = None
    thresholds: tuple[int, ...] | None = None
    predictor: str = "given"
    risk: float = 0.01
    cap: int | None = None
    margin: float = 0.05
    waits: bool = False
    fill: float = 0.98

    @classmethod
    def parse(cls, text: object) -> Self:
        call = split_call(text.strip().lower()) if isinstance(text, str) else None
        if not call:
            raise InputError(f"Cannot read the policy {text!r:.80}. Write name or name(key=value, ...).")
        name, arguments = call[0].replace("_", "-"), call[1]
        if name not in OPTIONS:
            raise InputError(f"There is no policy '{name}'. {suggest(name, OPTIONS)}")
        options = parse_options(name, arguments, OPTIONS[name], InputError)
        settings = cls(name, **{key: _checked(name, key, value) for key, value in options.items()})
        if settings.boundaries and settings.segments:
            raise InputError(f"{name} takes boundaries or segments, not both.")
        if len(counts := settings.thresholds or [1]) > 1 and len(counts) != len(settings.boundaries or ()):
            raise InputError(f"{name}: {len(counts)} thresholds need as many boundaries, such as boundaries=20/50.")
        return settings

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy in which these values replace the options that are None."""
        return dataclasses.replace(
            self, **{key: value for key, value in defaults.items() if getattr(self, key) is None}
        )

    def __str__(self) -> str:
        plain = type(self)(self.name)
        options = [
            f"{key}={'/'.join(map(str, value)) if isinstance(value, tuple) else str(value).lower()}"
            for key in OPTIONS[self.name]
            if (value := getattr(self, key)) != getattr(plain, key)
        ]
        return f"{self.name}({', '.join(options)})" if options else self.name


def checked_policy(text: object, predictor: object) -> PolicyConfig:
    """Parse a server's policy. Raises InputError if the policy would ignore the given length predictor."""
    settings = PolicyConfig.parse(text)
    if predictor is not None and not callable(predictor):
        raise InputError(f"The predictor must be a function, not {type(predictor).__name__}.")
    if predictor is not None and (settings.name, settings.predictor) != ("wait", "given"):
        raise InputError(f"The policy {settings} would not use your predictor. Only wait does.")
    return settings


def _checked(name: str, key: str, value: Any) -> Any:
    given = value
    if key in ("boundaries", "thresholds"):
        listed = re.fullmatch(rf"\d{{1,7}}(\s*/\s*\d{{1,7}}){{0,{_MOST_SEGMENTS - 1}}}", str(value), re.ASCII)
        value = tuple(map(int, str(value).split("/"))) if listed else ()
        if key == "thresholds":
            is_valid, expected = bool(value) and min(value) > 0, "whole numbers from 1, such as 2/1"
        else:
            is_valid = bool(value) and all(left < right for left, right in itertools.pairwise(value))
            expected = "rising whole numbers, such as 20/50"
    elif key in _RANGES:
        least, most = _RANGES[key]
        is_valid = type(value) in (int, float) and math.isfinite(value) and least <= value <= most
        expected = f"a number from {least:g} to {most:g}"
    elif key == "predictor":
        is_valid, expected = value in ("given", "learned"), "given or learned"
    elif key == "waits":
        is_valid, expected = isinstance(value, bool), "true or false"
    else:
        most = _MOST_SEGMENTS if key == "segments" else _MOST_COUNT
        is_valid, expected = type(value) is int and 1 <= value <= most, f"a whole number from 1 to {most:,}"
    if not is_valid:
        raise InputError(f"{name}: {key} must be {expected}, not {given!r:.40}.")
    return value
