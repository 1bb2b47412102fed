"""Samples a request's next token. Each request has a separate random generator, so batching changes nothing."""

import copy
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.engine.request import Logprob
from kvfold.engine.sampling_params import SamplingParams
from kvfold.utils.errors import Error

_LEAST_TEMPERATURE = 1e-5
_FIRST_CANDIDATES = 128  # top_p seldom needs more, and sorting a whole vocabulary takes milliseconds
_SCORED_ROWS = 32  # at a time, so that a chunk's logits are not held twice

Processor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Processors:
    """transformers' logits processors, by where they run among the sampler's steps. They run on the CPU."""

    before_penalty: Sequence[Processor] = ()
    after_penalty: Sequence[Processor] = ()
    truncations: Sequence[Processor] = ()


class Sampler:
    """Samples for one request. A field of its `SamplingParams` that is None is not applied."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        eos_token_ids: Collection[int],
        processors: Processors | None = None,
    ) -> None:
        self._params, self._eos_token_ids = params, list(eos_token_ids)
        self._temperature, self._penalty = params.temperature or 0.0, params.repetition_penalty or 1.0
        self._min_tokens, self._processors = params.min_tokens or 0, processors or Processors()
        # As a text, since the sign of a number would be ignored.
        self._random = random.Random(None if params.seed is None else str(params.seed))
        self._counts: Counter[int] = Counter()
        self._seen: set[int] | deque[int] | None = None
        if self._penalty != 1:
            self._seen = set(prompt) if params.repetition_window is None else deque(prompt, params.repetition_window)
        self._ids = None if self._processors == Processors() else torch.tensor([prompt])
        self._bias: tuple[Tensor, Tensor] | None = None
        self._generated = 0

    def choose(self, logits: Tensor, argmax: int | None = None, allowed: Tensor | None = None) -> int:
        """Return the next token, which is one of those that the mask `allowed` has."""
        adjusted = self._adjusted(logits if self._ids is None else logits.cpu())
        if allowed is not None:
            adjusted = torch.where(allowed.to(adjusted.device), adjusted, -math.inf)
            # A constraint wins over `min_tokens` and the model's bans.
            if (self._min_tokens or self._ids is not None) and adjusted.max() == -math.inf:
                adjusted = torch.where(allowed, logits, -math.inf).to(adjusted.device)
        if self._temperature >= _LEAST_TEMPERATURE:
            token = self._draw(adjusted)
        else:
            token = argmax if adjusted is logits and argmax is not None else int(adjusted.argmax())
        self._record(token)
        return token

    def guess(self, logits: Tensor, argmax: int, draft: Sequence[int]) -> int:
        """Return what `choose` would, after choosing the tokens of `draft`. It changes nothing.

        It uses the random number that `choose` will use, so similar logits mostly give the same token.
        """
        state = self._random, self._counts, self._seen, self._generated, self._ids
        self._random, self._counts = copy.copy(self._random), self._counts.copy()
        self._seen = copy.copy(self._seen)
        try:
            for token in draft:
                self._random.random()
                self._record(token)
            return self.choose(logits, argmax)
        finally:
            self._random, self._counts, self._seen, self._generated, self._ids = state

    def _record(self, token: int) -> None:
        self._counts[token] += 1
        self._generated += 1
        if isinstance(self._seen, set):
            self._seen.add(token)
        elif self._seen is not None:
            self._seen.append(token)
        if self._ids is not None:
            self._ids = torch.cat([self._ids, torch.tensor([[token]])], dim=1)

    def _processed(self, logits: Tensor, processors: Sequence[Processor]) -> Tensor:
        for processor in processors:
            assert self._ids is not None
            logits = processor(self._ids, logits[None].clone())[0]
        return logits

    def _adjusted(self, logits: Tensor) -> Tensor:
        params = self._params

        def indices(ids: Collection[int]) -> Tensor:
            return torch.tensor(list(ids), dtype=torch.long, device=logits.device)

        logits = self._processed(logits, self._processors.before_penalty)
        if self._seen:
            scores, penalty = logits[seen := indices(self._seen)], self._penalty
            logits = logits.index_put((seen,), torch.where(scores < 0, scores * penalty, scores / penalty))
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            costs = params.presence_penalty + params.frequency_penalty * logits.new_tensor([*self._counts.values()])
            logits = logits.index_add(0, indices(self._counts), -costs)
        if params.logit_bias:
            self._bias = self._bias or (indices(params.logit_bias), logits.new_tensor([*params.logit_bias.values()]))
            logits = logits.index_add(0, *self._bias)
        if self._generated < self._min_tokens and self._eos_token_ids:
            logits = logits.index_fill(0, indices(self._eos_token_ids), -math.inf)
        return self._processed(logits, self._processors.after_penalty)

    def _draw(self, logits: Tensor) -> int:
        params, ids = self._params, None
        probs = (logits if params.truncates_first else (logits - logits.max()) / self._temperature).softmax(0)
        if params.top_k and params.top_k > 0:
            probs, ids = probs.topk(min(params.top_k, len(probs)))
        if params.top_p is not None and params.top_p < 1:
            wanted, count = params.top_p * float(probs.sum()), _FIRST_CANDIDATES
            while (best := probs.topk(min(count, len(probs)))).values.sum() < wanted and count < len(probs):
                count *= 16
            kept = int((best.values.cumsum(0) < wanted).sum()) + 1
            probs, ids = best.values[:kept], best.indices[:kept] if ids is None else ids[best.indices[:kept]]
        if params.min_p:
            probs = probs * (probs >= params.min_p * probs.max())
        if self._processors.truncations:
            probs = self._processed(probs.log(), self._processors.truncations).softmax(0)
        if params.truncates_first:
            probs = (probs / probs.max()) ** (1 / self._temperature)
        bounds = probs.cumsum(0, dtype=torch.float64)
        # Above 0 and at most the total, so that it never lands on a token with no chance.
        place = int(torch.searchsorted(bounds, (1 - self._random.random()) * bounds[-1]))
        return place if ids is None else int(ids[place])


def argmax_rows(logits: Tensor) -> list[int]:
    """Return each row's most probable token, or -1 where its logits are not finite."""
    if logits.is_cpu:  # NumPy is several times faster at this
        array = logits.numpy()
        tokens = array.argmax(1).tolist()
        peaks = [array[row, token] for row, token in enumerate(tokens)]
    else:
        peaks, tokens = (part.tolist() for part in logits.max(1))
    return [token if math.isfinite(peak) else -1 for token, peak in zip(tokens, peaks, strict=True)]


def check_finite(argmaxes: list[int]) -> None:
    if -1 in argmaxes:
        raise Error("The model gave logits that are not finite. Try another dtype or recipe.")


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """Return the log-probability of `tokens[i]` under `logits[i]`, with the `top` most probable tokens there."""
    if len(logits) > _SCORED_ROWS:
        slices = (slice(start, start + _SCORED_ROWS) for start in range(0, len(logits), _SCORED_ROWS))
        return [logprob for rows in slices for logprob in logprobs_of(logits[rows], tokens[rows], top)]
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, torch.tensor(tokens, dtype=torch.long, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(top, logits.shape[1])))
    return [
        Logprob(token, logprob, list(zip(*best, strict=True)))
        for token, logprob, *best in zip(tokens, chosen, ids, values, strict=True)
    ]
