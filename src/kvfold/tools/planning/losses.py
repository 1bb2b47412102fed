"""Typical losses, by which weights and recipes are ranked together. They are KL divergences, in nats."""

from collections.abc import Sequence

from kvfold.models.weights.formats import LOSSLESS
from kvfold.tools.planning.scenarios import COMPACTING, EVICTING

WEIGHT_LOSSES = {LOSSLESS: 0.0, "q8": 0.0024, "q4": 0.13}
WEIGHTS_MEASURED_ON = "SmolLM2-1.7B"

# Typical of SmolLM2 models after 7,680 tokens. Eviction counts as more than any of them, since it can lose the
# very fact that is needed. Compaction counts as a few times its figure, as its loss grows while a text goes on.
_CACHE_LOSSES = {"q8": 0.0001, "q4": 0.008, "mixed": 0.015, "recall(bits=2)": 0.02, "recall": 0.03, EVICTING: 0.2}
_CACHE_LOSSES |= zip(COMPACTING, (0.016, 0.018), strict=True)


def total_loss(weights: str, recipe: str, preferred: Sequence[str]) -> float:
    """Add the losses. A recipe counts as no better than those before it in `preferred`, where slow ones come last."""
    return WEIGHT_LOSSES[weights] + max(_CACHE_LOSSES.get(name, 0) for name in preferred[: preferred.index(recipe) + 1])
