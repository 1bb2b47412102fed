"""Measures one recipe on one passage: its loss, its size, and its speed beside the baseline cache."""

import copy
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from kvfold.cache.cache import Cache
from kvfold.methods.recipe import Recipe
from kvfold.tools.evaluation.bench import differences_between, timed_pass
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.tuning.results import Trial

_TURN_STEPS = 32
_BASELINE_STEPS = 3
_BLOCK_TOKENS = 16


@dataclass(eq=False)
class Record:
    """All that is known of one recipe."""

    recipe: Recipe
    scorer: str = ""
    losses: list[Tensor] = field(default_factory=list)
    """For each passage, the KL divergence of each token."""
    seconds: float = 0.0
    baseline_seconds: float = 0.0
    """What the baseline cache would have taken for the same steps, at those moments."""
    bytes: int = 0
    offloaded_bytes: int = 0
    bytes_16bit: int = 0
    cost: float = 0.0
    """The seconds that its last passage took."""
    f1: list[float] = field(default_factory=list)

    @property
    def kl(self) -> float:
        return float(torch.cat(self.losses).mean())

    @property
    def speed(self) -> float:
        return self.baseline_seconds / self.seconds

    def trial(self) -> Trial:
        kl = bootstrap([block.tolist() for losses in self.losses for block in losses.split(_BLOCK_TOKENS)])
        f1 = statistics.mean(self.f1) if self.f1 else None
        ratio = self.bytes_16bit / self.bytes
        return Trial(str(self.recipe), self.bytes, self.offloaded_bytes, ratio, kl, self.speed, f1)


class Stopwatch:
    """A baseline cache that holds a prompt, and times a few decode steps on request."""

    def __init__(self, model: PreTrainedModel, prompt: Tensor, following: Tensor) -> None:
        self._model, self._following = model, following
        self._filled = transformers.DynamicCache(config=model.config)
        self.prefill_s = timed_pass(model, prompt, self._filled)[1]
        self._steps: Iterator[tuple[Tensor, float]] = iter(())
        self.step_s()

    def steps(self) -> Iterator[tuple[Tensor, float]]:
        """Yield the logits and the seconds of each token that follows the prompt."""
        cache = copy.deepcopy(self._filled)
        return (timed_pass(self._model, token, cache) for token in self._following.split(1, dim=1))

    def step_s(self) -> float:
        times: list[float] = []
        while len(times) < _BASELINE_STEPS:
            if step := next(self._steps, None):
                times.append(step[1])
            else:
                self._steps = self.steps()
        self.last_step_s = statistics.median(times)
        return self.last_step_s


def turns(model: PreTrainedModel, cache: Cache, following: Tensor, record: Record) -> Iterator[tuple[Tensor, float]]:
    """Decode the tokens one at a time. After every few, yield their logits and their seconds."""
    for turn in following.split(_TURN_STEPS, dim=1):
        logits, seconds = [], 0.0
        for token in turn.split(1, dim=1):
            step_logits, taken = timed_pass(model, token, cache)
            logits.append(step_logits)
            seconds += taken
            record.bytes = max(record.bytes, cache.state.nbytes)
        stats = cache.stats()
        record.offloaded_bytes, record.bytes_16bit = stats.offloaded_bytes, stats.bytes_16bit
        yield torch.cat(logits), seconds


def add_turn(
    record: Record, passage: int, expected: Tensor, logits: Tensor, seconds: float, baseline_step_s: float
) -> None:
    """Add one turn's losses and times to the record."""
    losses = differences_between(expected, logits)[:, 0].clamp(min=0).nan_to_num(nan=1e3).cpu()
    record.seconds, record.baseline_seconds = (
        record.seconds + seconds,
        record.baseline_seconds + baseline_step_s * len(logits),
    )
    record.losses[passage:] = [torch.cat([*record.losses[passage:], losses])]
