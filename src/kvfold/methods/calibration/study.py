"""What the fits of the attention methods share. Each runs the whole model as often as it needs."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from kvfold.cache.cache import Cache
from kvfold.methods.calibration import passes
from kvfold.methods.calibration.file import Calibration
from kvfold.methods.recipe import Recipe
from kvfold.models.hf_attention import AttentionCall
from kvfold.models.probe import ModelSpec
from kvfold.utils.archive import Array
from kvfold.utils.errors import UnsupportedModelError

Item = TypeVar("Item")
Fit = dict[int, dict[str, Tensor]]
"""By layer and name."""
Progress = Callable[[float], None]
"""Told the share that is done."""


def as_arrays(key: str, fit: Fit) -> dict[str, Array]:
    named = {f"{key}/{layer}.{name}": tensor for layer, own in fit.items() for name, tensor in own.items()}
    if not all(tensor.isfinite().all() for tensor in named.values()):
        raise UnsupportedModelError(f"Fitting {key} gave numbers that are not finite. Calibrate in float32.")
    return {name: tensor.detach().float().cpu().contiguous().numpy() for name, tensor in named.items()}


def counted(items: Iterable[Item], progress: Progress, begin: float, end: float) -> Iterator[Item]:
    listed = list(items)
    for done, item in enumerate(listed):
        progress(begin + (end - begin) * done / len(listed))
        yield item


@dataclass(frozen=True)
class CalibrationContext:
    model: torch.nn.Module
    spec: ModelSpec
    passages: Tensor
    tokenizer: PreTrainedTokenizerBase | None
    seed: int
    about: dict[str, Any]
    """As in the calibration."""

    @functools.cached_property
    def random(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def some(self, most: int) -> Tensor:
        """Passages from all over the text."""
        return self.passages[:: math.ceil(len(self.passages) / most)]

    def normal(self, *shape: int, device: torch.device) -> Tensor:
        return torch.randn(shape, generator=self.random).to(device)

    def trace(self, passage: Tensor) -> Iterator[tuple[AttentionCall, list[Tensor]]]:
        """Each layer with full attention, and its queries, keys and values: [1, heads, tokens, padded width]."""
        for layer, call in passes.calls_of(self.model, self.spec, passage).items():
            if not (shape := self.spec.layers[layer]).window:
                sides = zip((call.queries, call.keys, call.values), (0, 0, 1), strict=True)
                widths = shape.head.padded_widths
                yield call, [functional.pad(own, (0, widths[side] - own.shape[-1])) for own, side in sides]

    def cache(self, recipe: Recipe, fit: Fit) -> Cache:
        """With what has been fitted so far."""
        (key,) = recipe.calibrated_as
        return Cache(self.model, recipe, calibration=Calibration({**self.about, "parts": [key]}, as_arrays(key, fit)))


@contextlib.contextmanager
def hooked(handles: Iterable[torch.utils.hooks.RemovableHandle]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


def descend(parameters: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    """Adam, with a short warm-up and a linear decay."""
    leaves = [own.requires_grad_() for own in parameters]
    optimiser = torch.optim.Adam(leaves, betas=(0.9, 0.98), eps=1e-12)
    with torch.enable_grad():
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
            optimiser.zero_grad()
            torch.autograd.backward(loss_at(step))
            optimiser.step()
    for own in leaves:
        own.requires_grad_(False)


def ridge(inputs: Tensor, targets: Tensor, strength: float = 0.01) -> Tensor:
    """For [..., samples, inputs] and [..., samples]: the weights, and last the intercept."""
    means, spreads = inputs.mean(-2, keepdim=True), spread_of(inputs - inputs.mean(-2, keepdim=True))
    scaled, centre = (inputs - means) / spreads, targets.mean(-1, keepdim=True)
    gram = scaled.mT @ scaled + strength * inputs.shape[-2] * torch.eye(inputs.shape[-1], device=inputs.device)
    weights: Tensor = torch.linalg.solve(gram, scaled.mT @ (targets - centre).unsqueeze(-1)) / spreads.mT
    return torch.cat([weights[..., 0], centre - (means @ weights)[..., 0]], dim=-1)


def spread_of(vectors: Tensor) -> Tensor:
    """[..., 1, channels]: the root mean square, with a floor so that a quiet channel's noise is not magnified."""
    spreads = vectors.square().mean(-2, keepdim=True).sqrt()
    return spreads.maximum(0.3 * spreads.mean(-1, keepdim=True)).clamp(min=1e-6)
