"""Fits the predictors of `dejavu` and the routers of `depth`."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.methods.attention import Depth
from kvfold.methods.attention.readers.depth import ALWAYS_ROUTED, margins
from kvfold.methods.attention.readers.setup import predicted_layers, routed_layers
from kvfold.methods.calibration import passes
from kvfold.methods.calibration.study import (
    CalibrationContext,
    Fit,
    Progress,
    counted,
    descend,
    hooked,
    ridge,
    spread_of,
)
from kvfold.methods.recipe import Recipe
from kvfold.models.module_overrides import DecoderLayer, Units, find_layers, hidden_states
from kvfold.paging.codec import saturate

_TOKENS = 12_288  # that are kept, of all passages together
_RANK = 64
_STEPS, _BATCH, _RATE = 240, 512, 0.1
_PASSAGES_FOR_THRESHOLD = 4


def _sample(study: CalibrationContext, tensor: Tensor) -> Tensor:
    """The same tokens of every [1, tokens, channels], without the attention sinks."""
    return tensor.flatten(0, -2)[ALWAYS_ROUTED :: math.ceil(study.passages.numel() / _TOKENS)].float()


def contributions(units: Units, taken: Tensor) -> Tensor:
    """[tokens, units]: the length of what each adds to the layer's output, from the taker's input."""
    columns = units.taker.weight.float().unflatten(1, (units.count, -1))
    if columns.shape[2] == 1:
        return torch.mul(taken.abs(), columns[..., 0].square().sum(0).sqrt())
    own = taken.unflatten(1, (units.count, -1)).transpose(0, 1)
    return torch.sum(own @ torch.einsum("oua,oub->uab", columns, columns) * own, 2).clamp(min=0).sqrt().T


def fit_dejavu(study: CalibrationContext, recipe: Recipe, progress: Progress) -> Fit:
    layers = find_layers(study.model, "dejavu", predicted_layers(study.spec)).items()
    every = {
        (layer, kind): own for layer, whole in layers for kind, own in whole.units(study.spec.layers[layer]).items()
    }
    inputs: dict[object, list[Tensor]] = defaultdict(list)
    labels: dict[object, list[Tensor]] = defaultdict(list)

    def note_input(key: tuple[int, str], _: object, arguments: tuple[Tensor]) -> None:
        inputs[key].append(saturate(_sample(study, arguments[0]), torch.float16))

    def note_labels(key: tuple[int, str], _: object, arguments: tuple[Tensor]) -> None:
        lengths = contributions(every[key], _sample(study, arguments[0]))
        labels[key].append(lengths > lengths.median(1, keepdim=True).values)

    def hooks() -> Iterator[Any]:
        for key, units in every.items():
            yield units.makers[0].register_forward_pre_hook(functools.partial(note_input, key))
            yield units.taker.register_forward_pre_hook(functools.partial(note_labels, key))

    with hooked(hooks()):
        for passage in counted(study.passages, progress, 0, 0.5):
            passes.calls_of(study.model, study.spec, passage)
    fit: Fit = defaultdict(dict)
    for key in counted(every, progress, 0.5, 1):
        found = _fit_predictor(study, torch.cat(inputs.pop(key)).float(), torch.cat(labels.pop(key)))
        fit[key[0]] |= {f"{key[1]}_{name}": own for name, own in found.items()}
    return fit


def _fit_predictor(study: CalibrationContext, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """`rates` are how often each unit mattered, which is all that a static choice could go by."""
    mean, rates, rank = hidden.mean(0), labels.float().mean(0), min(_RANK, labels.shape[1], hidden.shape[1])
    scale = 1 / (spread_of(hidden - mean) * math.sqrt(hidden.shape[1]))
    scaled, inner = (hidden - mean) * scale, study.normal(hidden.shape[1], rank, device=hidden.device)
    outer, bias = hidden.new_zeros(rank, labels.shape[1]), rates.logit(1e-3)

    def loss_at(step: int) -> Tensor:
        rows = torch.randint(len(hidden), (_BATCH,), generator=study.random).to(hidden.device)
        logits = scaled[rows] @ inner @ (outer / rank) + bias
        return functional.binary_cross_entropy_with_logits(logits, labels[rows].float())

    descend([inner, outer], loss_at, _STEPS, _RATE)
    inner, outer = inner * scale.T, outer / rank
    return {"inner": inner, "outer": outer, "bias": bias - mean @ inner @ outer, "rates": rates}


def fit_depth(study: CalibrationContext, recipe: Recipe, progress: Progress) -> Fit:
    part = recipe.routing
    assert isinstance(part, Depth)
    layers = find_layers(study.model, part.name, routed_layers(study.spec))
    seen = _Updates(study, layers)
    with hooked(seen.hooks()):
        for passage in counted(study.passages, progress, 0, 0.8):
            passes.calls_of(study.model, study.spec, passage)
    routers = {layer: ridge(seen.inputs(layer), seen.log_shares(layer)) for layer in layers}
    fit = _with_threshold(routers, seen, part.skip)
    # Tokens that pass a layer by change what the later ones get, so the threshold is set again with routing on.
    seen = _Updates(study, layers)
    for passage in counted(study.some(_PASSAGES_FOR_THRESHOLD), progress, 0.8, 1):
        cache = study.cache(Recipe(part), fit)
        with hooked(seen.hooks()):
            cache.prefill(passage, chunk_size=len(passage))
    return _with_threshold(routers, seen, part.skip)


class _Updates:
    """Of each layer's attention: its input, and the lengths of its output and of what that is added to."""

    def __init__(self, study: CalibrationContext, layers: dict[int, DecoderLayer]) -> None:
        self._study, self._layers = study, layers
        self._seen: dict[tuple[int, str], list[Tensor]] = defaultdict(list)

    def hooks(self) -> Iterator[Any]:
        for layer, own in self._layers.items():
            yield own.whole.register_forward_pre_hook(functools.partial(self._before, layer), with_kwargs=True)
            yield own.attention.register_forward_hook(functools.partial(self._after, layer), with_kwargs=True)

    def _before(self, layer: int, _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._seen[layer, "residual"].append(_sample(self._study, hidden_states(arguments, options)).norm(dim=1))

    def _after(self, layer: int, _: object, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        hidden = _sample(self._study, hidden_states(arguments, options))
        self._seen[layer, "input"].append(saturate(hidden, torch.float16))
        self._seen[layer, "update"].append(_sample(self._study, output[0]).norm(dim=1))

    def inputs(self, layer: int) -> Tensor:
        return torch.cat(self._seen[layer, "input"]).float()

    def log_shares(self, layer: int) -> Tensor:
        update, residual = (torch.cat(self._seen[layer, name]).clamp(min=1e-12) for name in ("update", "residual"))
        return (update / residual).log()


def _with_threshold(routers: dict[int, Tensor], seen: _Updates, skip: float) -> Fit:
    """One for all layers, so that those whose attention adds least are passed by most."""
    every = torch.cat([margins(router, seen.inputs(layer)).cpu() for layer, router in routers.items()])
    threshold = every.kthvalue(int(skip * len(every)) + 1).values.item()
    return {layer: {"router": torch.cat([own[:-1], own[-1:] - threshold])} for layer, own in routers.items()}
