"""How far a recipe's predictions are from the full cache's, token by token."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.methods.recipe import Recipe
from kvfold.tools.evaluation.bench import differences_between
from kvfold.tools.evaluation.intervals import Estimate, bootstrap
from kvfold.tools.evaluation.shared import SharedPrefill

_BLOCK_TOKENS = 16
_TOKENS_A_BATCH = 8192  # bounds the recording


@dataclass(frozen=True)
class Fidelity:
    kl: Estimate
    top1_agreement: Estimate
    perplexity: Estimate


@torch.no_grad()
def measure_fidelity(
    shared: SharedPrefill, recipes: list[Recipe], passages: Tensor, steps: int, advance: Callable[[float], None]
) -> dict[Recipe, Fidelity]:
    """Decode the `steps` tokens before each passage's last, one at a time. The first recipe is the full cache."""
    context = passages.shape[1] - steps - 1
    rows: dict[Recipe, list[Tensor]] = {recipe: [] for recipe in recipes}
    for batch in passages.split(max(1, _TOKENS_A_BATCH // context)):
        recording = shared.record(batch[:, :context])
        caches = [shared.fill(recipe, recording) for recipe in recipes]
        del recording
        figures = []
        for step in range(context, context + steps):
            token, following = batch[:, step : step + 1], batch[:, step + 1]
            logits = [shared.model(token, cache=cache, use_cache=True).logits[:, -1].float() for cache in caches]
            losses = [
                torch.nn.functional.cross_entropy(recipe_logits, following, reduction="none")
                for recipe_logits in logits
            ]
            figures.append(
                torch.stack(
                    [
                        torch.column_stack([differences_between(logits[0], recipe_logits), loss])
                        for recipe_logits, loss in zip(logits, losses, strict=True)
                    ]
                )
            )
            advance(len(batch) / len(passages) / steps)
        for recipe, by_passage in zip(recipes, torch.stack(figures, dim=2), strict=True):
            rows[recipe] += by_passage.unbind()
    return {recipe: summarize_tokens(rows[recipe]) for recipe in recipes}


def summarize_tokens(passages: Iterable[Tensor]) -> Fidelity:
    """Each passage is [tokens, 4]: the columns of `differences_between`, and the cross-entropy."""
    blocks = [block for passage in passages for block in passage.split(_BLOCK_TOKENS)]

    def estimate(column: int) -> Estimate:
        return bootstrap([block[:, column].clamp(min=0).tolist() for block in blocks])

    return Fidelity(estimate(0), estimate(1), estimate(3).exp())
