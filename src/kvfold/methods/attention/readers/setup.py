"""Makes the readers that a recipe names, from its calibration."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvfold.methods.attention import DejaVu, Depth, Less, Linear, Longformer, MInference, Star
from kvfold.methods.attention.readers.band import BandReader
from kvfold.methods.attention.readers.base import Reader
from kvfold.methods.attention.readers.dejavu import DejaVuReader, Predictor
from kvfold.methods.attention.readers.depth import DepthReader
from kvfold.methods.attention.readers.less import Kernels, LessReader
from kvfold.methods.attention.readers.linear import LinearReader, Maps
from kvfold.methods.attention.readers.minference import PATTERNS, MInferenceReader
from kvfold.methods.attention.readers.star import StarReader
from kvfold.methods.base import Method
from kvfold.methods.calibration.file import Calibration
from kvfold.methods.recipe import Recipe
from kvfold.models import module_overrides
from kvfold.models.probe import ModelSpec
from kvfold.models.rotary import find_rotaries
from kvfold.utils.errors import DamagedError, RecipeError

TOLERATED_KL = 0.03  # the sum of what the converted layers lose, each alone

Fitted = Callable[..., Tensor]


def full_layers(spec: ModelSpec) -> list[int]:
    return [layer for layer, shape in spec.layers.items() if not shape.window]


def routed_layers(spec: ModelSpec) -> list[int]:
    """Of the deeper half, without the last."""
    deeper = list(spec.layers)[max(len(spec.layers) // 2, 1) : -1]
    return [layer for layer in deeper if not spec.layers[layer].window]


def predicted_layers(spec: ModelSpec) -> list[int]:
    return list(spec.layers)[1:-1]


@torch.inference_mode(False)
def make_readers(
    model: torch.nn.Module, spec: ModelSpec, recipe: Recipe, calibration: Calibration | None
) -> list[Reader]:
    def fitted(part: Method, layer: int, name: str, *shape: int | None) -> Tensor:
        assert calibration is not None
        return calibration.tensor(recipe.key_of(part), layer, name, spec.layers[layer].device, *shape)

    return [_reader(model, spec, recipe, part, functools.partial(fitted, part)) for part in recipe.methods]


def _reader(model: torch.nn.Module, spec: ModelSpec, recipe: Recipe, part: Method, fitted: Fitted) -> Reader:
    full = full_layers(spec)
    if isinstance(part, Linear | Less) and spec.rotary_limit and spec.rotary_limit < (spec.context_length or 0):
        raise RecipeError(
            f"{part.name} is fitted to one rotary embedding, and this one changes past {spec.rotary_limit:,} tokens."
        )

    def tensors(layer: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        return {name: fitted(layer, name, *shape) for name, shape in shapes.items()}

    match part:
        case Star():
            return StarReader(part, frozenset(full), recipe.scorer.sinks if recipe.scorer else 0)
        case Longformer():
            return BandReader(part.band, frozenset(full), part.dilation)
        case MInference():
            shapes = {layer: spec.layers[layer] for layer in full}
            patterns = {
                layer: fitted(layer, "patterns", own.kv_heads * own.group).long().tolist()
                for layer, own in shapes.items()
            }
            if not all(0 <= own < len(PATTERNS) for heads in patterns.values() for own in heads):
                raise DamagedError("The calibration is damaged: it names a pattern that minference does not have.")
            return MInferenceReader(part.budget, patterns)
        case Linear():
            converted = _converted(part, {layer: float(fitted(layer, "loss", 1)) for layer in full})
            maps = {layer: Maps(**tensors(layer, Maps.shapes(part, spec.layers[layer]))) for layer in converted}
            return LinearReader(part, maps, find_rotaries(model, or_none=True))
        case Less():
            return LessReader(
                part, {layer: Kernels(**tensors(layer, Kernels.shapes(part, spec.layers[layer]))) for layer in full}
            )
        case DejaVu():
            return _dejavu(model, spec, part, fitted)
    assert isinstance(part, Depth)
    layers = module_overrides.find_layers(model, part.name, routed_layers(spec))
    routers = {layer: (own.attention, fitted(layer, "router", own.width + 1)) for layer, own in layers.items()}
    module_overrides.attach([module for module, _ in routers.values()])
    return DepthReader(routers if part.skip else {})


def _converted(part: Linear, losses: dict[int, float]) -> list[int]:
    ranked = sorted(losses, key=losses.__getitem__)
    if isinstance(part.layers, int):
        return ranked[: part.layers]
    tolerated = int((np.cumsum([losses[layer] for layer in ranked]) <= TOLERATED_KL).sum())
    return ranked if part.layers == "all" else ranked[: max(tolerated, 1)]


def _dejavu(model: torch.nn.Module, spec: ModelSpec, part: DejaVu, fitted: Fitted) -> Reader:
    found = {}
    for layer, own in module_overrides.find_layers(model, part.name, predicted_layers(spec)).items():
        for kind, units in own.units(spec.layers[layer]).items():
            # A sliding layer has no sparse kernel to skip heads with.
            if layer >= part.dense_layers and not (kind == "heads" and spec.layers[layer].window):
                inner = fitted(layer, f"{kind}_inner", own.width, None)
                outer, bias = (
                    fitted(layer, f"{kind}_outer", inner.shape[1], units.count),
                    fitted(layer, f"{kind}_bias", units.count),
                )
                found[layer, kind] = units, Predictor(inner, outer, bias)
    module_overrides.attach([module for units, _ in found.values() for module in (*units.makers, units.taker)])
    return DejaVuReader(part, found, frozenset(full_layers(spec)))
