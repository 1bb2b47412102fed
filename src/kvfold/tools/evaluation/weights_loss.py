"""What quantised weights lose against the lossless model. The two models are never in memory together."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from kvfold.models.loading import ModelLoader
from kvfold.tools.evaluation.bench import differences_between
from kvfold.tools.evaluation.fidelity import Fidelity, summarize_tokens
from kvfold.tools.evaluation.intervals import Estimate
from kvfold.tools.preflight import MemoryNeeds, check_fits
from kvfold.utils.errors import CacheFullError, WeightsTooLargeError


@dataclass(frozen=True)
class WeightsLoss:
    fidelity: Fidelity | None
    """None if the lossless model does not fit in memory, which `problem` then says."""
    lossless_perplexity: Estimate | None = None
    problem: str | None = None


class LosslessBaseline:
    """The lossless model's logits for the `steps` tokens before each passage's last. The model is not kept."""

    def __init__(self, loader: ModelLoader, passages: Tensor, steps: int) -> None:
        self._passages, self._steps, self._problem = passages, steps, ""
        self._logits: list[Tensor] = []
        lossless = loader.with_weights(None)
        size = 4 * len(passages) * steps * loader.source.config.get_text_config(decoder=True).vocab_size
        try:
            check_fits(lossless, MemoryNeeds(lossless, passages.shape[1]), "its logits", size, "fewer steps")
            self._logits = list(self._logits_of(lossless.load()))
        except (CacheFullError, WeightsTooLargeError):
            self._problem = "The lossless model does not fit in memory, so the loss of the weights was not measured."
        gc.collect()  # a model has reference cycles, and the next one needs its memory

    @torch.no_grad()
    def _logits_of(self, model: PreTrainedModel) -> Iterator[Tensor]:
        # One pass is enough here, since a token's activations are rounded alike in a prefill and in a decode step.
        for passage in self._passages:
            yield model(passage[None, :-1], use_cache=False, logits_to_keep=self._steps).logits[0, -self._steps :]

    def loss_of(self, model: PreTrainedModel) -> WeightsLoss:
        if self._problem:
            return WeightsLoss(None, problem=self._problem)
        targets = self._passages[:, -self._steps :]
        fidelity = summarize_tokens(map(_figures, self._logits, self._logits_of(model), targets))
        return WeightsLoss(fidelity, summarize_tokens(map(_figures, self._logits, self._logits, targets)).perplexity)


def _figures(expected: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits, targets, reduction="none")
    return torch.column_stack([differences_between(expected, logits), losses])
