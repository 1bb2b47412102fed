"""What a search is asked for. No torch here, so that the command can refuse bad arguments at once."""

import math
import numbers
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kvfold.utils.errors import InputError
from kvfold.utils.sizes import parse_count, parse_size

LEAST_CONTEXT = 128


@dataclass(frozen=True)
class Demands:
    """The limits of a search. Its clock starts when it is made."""

    context: int
    max_bytes: int
    max_kl: float
    min_speed: float
    disk: bool
    seconds: float
    memory: int | None = None
    """For the weights, the cache and the rest of the process together."""
    _began: float = field(default_factory=time.monotonic)

    @classmethod
    def of(
        cls,
        context: int | str,
        max_bytes: int | str | None,
        max_kl: float | None,
        min_speed: float,
        disk: bool,
        minutes: float,
        memory: int | str | None = None,
    ) -> Self:
        if (tokens := parse_count(context, "context")) < LEAST_CONTEXT:
            raise InputError(
                f"context must be at least {LEAST_CONTEXT} tokens. A shorter text is not worth compressing."
            )
        if max_bytes is None and memory is None:
            raise InputError("Give --max-bytes for the cache, or --memory for the weights and the cache together.")
        total = None if memory is None else parse_size(memory, "memory")
        return cls(
            tokens,
            (total or 0) if max_bytes is None else parse_size(max_bytes, "max_bytes"),
            math.inf if max_kl is None else _checked("max_kl", max_kl, may_be_zero=False),
            _checked("min_speed", min_speed, may_be_zero=True),
            bool(disk),
            60 * min(_checked("minutes", minutes, may_be_zero=False), 1e6),
            total,
        )

    def part(self, max_bytes: int, spent_kl: float, share: float) -> Self:
        """Return the demands on the cache beside weights that lose `spent_kl`, with a share of the time left."""
        seconds, now = max(self.left, 0) * share, time.monotonic()
        return replace(self, max_bytes=max_bytes, max_kl=self.max_kl - spent_kl, seconds=seconds, _began=now)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed


def _checked(name: str, number: Any, *, may_be_zero: bool) -> float:
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool) and math.isfinite(number)
    if not is_number or number < 0 or not (number or may_be_zero):
        raise InputError(f"{name} must be a number {'from 0 up' if may_be_zero else 'above 0'}, not {number!r}.")
    return float(number)
