"""The requests of a simulation, and synthetic ones."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvfold.tools.simulation.cells import MOST_LENGTH
from kvfold.utils.errors import InputError

BLOCK_TOKENS = 512

_KIND = re.compile(r"(?:(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9})[*%:]?)?p(\d{1,9})d(\d{1,9})", re.ASCII)


@dataclass(frozen=True)
class Workload:
    name: str
    layout: str
    """The name of the trace's format, such as Azure."""
    arrivals: NDArray[np.float64] | None
    """The seconds of arrival, ascending from 0. None if the trace has only lengths."""
    prompts: NDArray[np.int64]
    outputs: NDArray[np.int64]
    """The output lengths, including the token that the prefill generates."""
    blocks: list[tuple[int, ...]] | None = None
    """For each prompt, an id for every `BLOCK_TOKENS` tokens. Equal ids have the same text up to their end."""
    failed: int = 0
    """Further requests, which the trace marks as failed."""

    @property
    def rate(self) -> float | None:
        """The mean requests a second, or None if there are no times or all requests arrive at once."""
        span = 0 if self.arrivals is None or not len(self.arrivals) else float(self.arrivals[-1])
        return (len(self.prompts) - 1) / span if span else None

    def first(self, count: int) -> Self:
        if count >= len(self.prompts):
            return self
        arrivals, blocks = None if self.arrivals is None else self.arrivals[:count], self.blocks and self.blocks[:count]
        return type(self)(self.name, self.layout, arrivals, self.prompts[:count], self.outputs[:count], blocks)

    def faster(self, factor: float) -> Self:
        assert self.arrivals is not None
        return dataclasses.replace(self, arrivals=self.arrivals / factor)

    def at(self, rate: float, seed: int) -> Self:
        """Return the workload with its arrivals scaled to this mean rate, or with Poisson arrivals if it has none."""
        if self.rate:
            return self.faster(rate / self.rate)
        gaps = np.random.default_rng([seed, 1]).exponential(1 / rate, len(self.prompts))
        return dataclasses.replace(self, arrivals=gaps.cumsum() - gaps[:1])


def synthetic(text: str, count: int, seed: int) -> Workload | None:
    """Draw `count` requests from a mix such as `70%p512d20+30%p512d50`. Returns None for any other text."""
    kinds = [_KIND.fullmatch(part) for part in re.split(r"[+,]", "".join(text.lower().split()))]
    if not all(kinds):
        return None
    weights, prompts, decodes = np.array([kind.groups("1") for kind in kinds if kind], np.float64).T
    if not weights.all() or not prompts.all() or max(prompts.max(), decodes.max()) > MOST_LENGTH:
        raise InputError(f"In {text!r}, shares and prompts must be above 0, and lengths at most {MOST_LENGTH:,}.")
    chosen = np.random.default_rng([seed, 0]).choice(len(weights), count, p=weights / weights.sum())
    return Workload(text, "synthetic", None, prompts[chosen].astype(np.int64), decodes[chosen].astype(np.int64) + 1)
