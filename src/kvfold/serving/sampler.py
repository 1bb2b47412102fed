"""Chooses a request's next token. Each request has its own random numbers, so its neighbours change nothing."""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kvfold.serving.options import Options
from kvfold.serving.request import Logprob

_LEAST_TEMPERATURE = 1e-5
_FIRST_CANDIDATES = 128  # top_p seldom needs more, and sorting a whole vocabulary takes milliseconds


class Sampler:
    def __init__(self, options: Options, prompt: Sequence[int], endings: Collection[int]) -> None:
        self._options, self._endings = options, list(endings)
        # As a text, since the sign of a number would be ignored.
        self._random = random.Random(None if options.seed is None else str(options.seed))
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt) if options.repetition_penalty != 1 else None
        self._generated = 0

    def choose(self, logits: Tensor, likeliest: int) -> int:
        adjusted = self._adjusted(logits)
        if self._options.temperature >= _LEAST_TEMPERATURE:
            token = self._draw(((adjusted - adjusted.max()) / self._options.temperature).softmax(0))
        else:
            token = likeliest if adjusted is logits else int(adjusted.argmax())
        self._counts[token] += 1
        self._generated += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _adjusted(self, logits: Tensor) -> Tensor:
        options = self._options

        def indices(ids: Collection[int]) -> Tensor:
            return torch.tensor(list(ids), dtype=torch.long, device=logits.device)

        if self._seen:
            own = logits[seen := indices(self._seen)]
            penalty = options.repetition_penalty
            logits = logits.index_put((seen,), torch.where(own < 0, own * penalty, own / penalty))
        if self._counts and (options.presence_penalty or options.frequency_penalty):
            costs = options.presence_penalty + options.frequency_penalty * logits.new_tensor([*self._counts.values()])
            logits = logits.index_add(0, indices(self._counts), -costs)
        if options.logit_bias:
            logits = logits.index_add(0, indices(options.logit_bias), logits.new_tensor([*options.logit_bias.values()]))
        if self._generated < options.min_tokens and self._endings:
            logits = logits.index_fill(0, indices(self._endings), -math.inf)
        return logits

    def _draw(self, chances: Tensor) -> int:
        options, ids = self._options, None
        if options.top_k > 0:
            chances, ids = chances.topk(min(options.top_k, len(chances)))
        if options.top_p < 1:
            wanted, count = options.top_p * float(chances.sum()), _FIRST_CANDIDATES
            while (best := chances.topk(min(count, len(chances)))).values.sum() < wanted and count < len(chances):
                count *= 16
            kept = int((best.values.cumsum(0) < wanted).sum()) + 1
            chances, ids = best.values[:kept], best.indices[:kept] if ids is None else ids[best.indices[:kept]]
        if options.min_p:
            chances = chances * (chances >= options.min_p * chances.max())
        bounds = chances.cumsum(0, dtype=torch.float64)
        # Above 0 and at most the total, so that it never lands on a token with no chance.
        place = int(torch.searchsorted(bounds, (1 - self._random.random()) * bounds[-1]))
        return place if ids is None else int(ids[place])


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """For [tokens, vocabulary], and the token that followed each."""
    logprobs = logits.log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, dtype=torch.long, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(top, logits.shape[1])))
    return [
        Logprob(token, logprob, list(zip(*best, strict=True)))
        for token, logprob, *best in zip(tokens, own, ids, values, strict=True)
    ]
