"""Fits the feature maps of `linear` and `less` to the attention of the frozen model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.cache.cache import Cache
from kvfold.methods.attention import Less, Linear
from kvfold.methods.attention.readers.base import blend
from kvfold.methods.attention.readers.less import Kernels
from kvfold.methods.attention.readers.linear import Maps
from kvfold.methods.attention.readers.setup import full_layers
from kvfold.methods.calibration.examples import Example, record
from kvfold.methods.calibration.study import CalibrationContext, Fit, Progress, counted, descend, ridge, spread_of
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary, find_rotaries
from kvfold.utils.errors import InputError, RecipeError

_STEPS = 160
_RATE = 0.1
_PASSAGES = 12
_SINKS = Linear().prefix
_JUDGED_TOKENS = 768  # after the first window of a held-out passage
_FIRST_DECAY = 2**-8
_EVICTION_CHUNKS = 12

Error = Callable[[Tensor, Example], Tensor]


def fit_linear(study: CalibrationContext, recipe: Recipe, progress: Progress) -> Fit:
    part, passages = recipe.pattern, study.some(_PASSAGES + 1)
    assert isinstance(part, Linear)
    if (length := passages.shape[1]) < 2 * (part.window + _SINKS):
        raise InputError(f"To fit {part}, give a context and a text of at least {2 * (part.window + _SINKS):,} tokens.")

    def is_offloaded(_: int, places: Tensor) -> Tensor:
        tokens = torch.arange(length, device=places.device)
        return ((tokens >= _SINKS) & (tokens <= places[:, None] - part.window))[None, None]

    fit, rotaries = {}, find_rotaries(study.model, or_none=True)
    recordings = record(study, passages[: max(len(passages) - 1, 1)], progress, 0.15)
    for layer in counted(list(recordings), progress, 0.15, 0.8):
        shape, own = study.spec.layers[layer], recordings.pop(layer)
        examples = [_unrotated(example, rotaries[layer]) for example in own.examples(is_offloaded)]
        fit[layer] = vars(_fit_maps(study, part, shape, examples, own.error(shape)))

    held_out = passages[-1:, : part.window + _JUDGED_TOKENS]

    def predictions(cache: Cache) -> Tensor:
        logits: Tensor = study.model(held_out, cache=cache, use_cache=True).logits[0, part.window :: 4]
        return logits.float().log_softmax(-1)

    expected, alone = predictions(Cache(study.model)), Recipe(dataclasses.replace(part, layers=1, prefix=_SINKS))
    losses = {}
    for layer in counted(fit, progress, 0.8, 1):
        first = {other: {**own, "loss": torch.tensor([other != layer])} for other, own in fit.items()}
        found = predictions(study.cache(alone, first))
        losses[layer] = functional.kl_div(found, expected, reduction="batchmean", log_target=True).clamp(min=0)
    return {layer: {**own, "loss": losses[layer].view(1)} for layer, own in fit.items()}


def _unrotated(example: Example, rotary: Rotary) -> Example:
    keys = rotary.unrotate(example.keys, torch.arange(example.keys.shape[1]))
    return dataclasses.replace(example, queries=rotary.unrotate(example.queries, example.places), keys=keys)


def _standardised(vectors: Tensor) -> Callable[[Tensor], Tensor]:
    """Turns an affine map of these vectors, once they are centred and of length about 1, into one of the vectors."""
    mean = vectors.mean(-2, keepdim=True)
    scale = 1 / (spread_of(vectors - mean).mT * math.sqrt(vectors.shape[-1]))

    def fold(weights: Tensor) -> Tensor:
        linear = weights[..., :-1, :] * scale
        return torch.cat([linear, weights[..., -1:, :] - mean @ linear], dim=-2)

    return fold


def _fit_maps(
    study: CalibrationContext, part: Linear, shape: LayerShape, examples: list[Example], error: Error
) -> Maps:
    queries, half = torch.cat([own.queries for own in examples], dim=2), part.features // 2
    for_queries, for_keys = _standardised(queries), _standardised(examples[0].keys[:, _SINKS:])
    learnt = Maps(**{name: torch.zeros(own, device=shape.device) for name, own in Maps.shapes(part, shape).items()})
    for own in (learnt.queries, learnt.keys):
        own[..., :-1, :half] = 0.5 * study.normal(*own[..., :-1, :half].shape, device=shape.device)
    learnt.queries[..., -1, half + 1 :] = math.log(math.e - 1)  # every level starts with a weight of 1
    learnt.decay[:] = math.log(_FIRST_DECAY)
    gate, powers = torch.zeros_like(learnt.queries), torch.zeros_like(learnt.powers)

    def maps() -> Maps:
        folded = for_queries(learnt.queries) + gate, for_keys(learnt.keys)
        return Maps(*folded, powers + 0.1 * learnt.powers, learnt.decay)

    def sums_of(own: Maps, example: Example) -> tuple[Tensor, Tensor, Tensor]:
        seen, (features, gates, levels) = example.places - part.window + 1 - _SINKS, own.of_queries(example.queries)
        tokens = own.of_tokens(example.keys[:, _SINKS:], example.values[:, _SINKS:])
        return own.form(part.kind).parallel(features, levels, seen, *tokens), gates, seen.log()

    # The gate starts as a regression of the share of attention that the far tokens really have.
    sums, _, log_counts = zip(*(sums_of(maps(), own) for own in examples), strict=True)
    near, far = (torch.cat([getattr(own, name) for own in examples], dim=2) for name in ("near_weight", "far_weight"))
    inputs = torch.cat([queries, -near.unsqueeze(-1), -torch.cat(log_counts).expand_as(near).unsqueeze(-1)], dim=-1)
    weights = ridge(inputs, far - near - torch.cat(sums, dim=2)[..., -1].log())
    gate[..., :-1, half], powers[:], gate[..., -1, half] = weights[..., :-3], weights[..., -3:-1], weights[..., -1]

    def loss_at(step: int) -> Tensor:
        own, example = maps(), examples[step % len(examples)]
        return error(own.merge(example.near_output, example.near_weight, *sums_of(own, example)), example)

    descend(vars(learnt).values(), loss_at, _STEPS, _RATE)
    return maps()


def fit_less(study: CalibrationContext, recipe: Recipe, progress: Progress) -> Fit:
    part, scorer, passages = recipe.residue, recipe.scorer, study.some(_PASSAGES)
    assert part is not None
    assert scorer is not None
    if not (scorer.budget or scorer.keep):
        raise RecipeError(f"less is fitted to what its scorer evicts, so give {scorer.name} a budget or keep.")
    evictions = [_evictions(study, recipe._policy, own) for own in counted(passages, progress, 0, 0.35)]

    def is_offloaded(layer: int, passage: int, places: Tensor) -> Tensor:
        return evictions[passage][layer].to(places.device)[:, None, None] <= places[:, None]

    if all((own >= passages.shape[1]).all() for own in map(evictions[0].__getitem__, full_layers(study.spec))):
        raise InputError(f"{scorer} evicts nothing from {passages.shape[1]:,} tokens. Give a longer context and text.")
    fit, recordings = {}, record(study, passages, lambda share: progress(0.35 + share), 0.15)
    for layer in counted(list(recordings), progress, 0.5, 1):
        shape, own = study.spec.layers[layer], recordings.pop(layer)
        examples = own.examples(functools.partial(is_offloaded, layer))
        fit[layer] = vars(_fit_kernels(study, part, shape, examples, own.error(shape)))
    return fit


def _evictions(study: CalibrationContext, policy: Recipe, passage: Tensor) -> dict[int, Tensor]:
    """By layer, [KV heads, tokens]: the first query that does not see each, if the text comes in chunks."""
    cache = Cache(study.model, policy)
    found = {
        layer: torch.zeros(own.kv_heads, len(passage), dtype=torch.int32) for layer, own in study.spec.layers.items()
    }
    chunks = passage.tensor_split(_EVICTION_CHUNKS)
    for own in found.values():
        own[:, : len(chunks[0])] = len(chunks[0])
    for chunk, following in itertools.pairwise(chunks):
        cache.prefill(chunk, chunk_size=len(chunk), tokenizer=study.tokenizer)
        seen = cache.get_seq_length()
        for layer, heads, numbers in cache.state.kv_cache.layers():
            for own, head in zip(found[layer], numbers.tolist(), strict=True):
                indices = np.arange(heads.keys.start[head], heads.keys.length[head])
                own[heads.positions(np.full_like(indices, head), indices)] = seen + len(following)
                own[seen : seen + len(following)] = seen + len(following)
    return found


def _fit_kernels(
    study: CalibrationContext, part: Less, shape: LayerShape, examples: list[Example], error: Error
) -> Kernels:
    shapes = Kernels.shapes(part, shape)
    learnt = {name: study.normal(*own, device=shape.device) for name, own in shapes.items()}
    if not examples:  # a layer with a budget of its own that was never reached
        return Kernels(**{name: 0 * own for name, own in learnt.items()})
    scales = {name: 1 / math.sqrt(own[-2]) * torch.ones((), device=shape.device) for name, own in shapes.items()}
    scales["query_inner"] = scales["query_inner"] / spread_of(torch.cat([own.queries for own in examples], dim=2)).mT
    scales["key_inner"] = scales["key_inner"] / spread_of(examples[0].keys).mT
    scales["log_scale"].fill_(1)
    learnt["key_mixing"].zero_()

    def kernels() -> Kernels:
        return Kernels(**{name: own * scales[name] for name, own in learnt.items()})

    def sums_of(own: Kernels, example: Example) -> Tensor:
        weights = own.of_queries(example.queries) @ own.of_keys(example.keys).unsqueeze(1).mT * example.is_offloaded
        return weights @ functional.pad(example.values, (0, 1), value=1.0).unsqueeze(1)

    gaps = [own.far_weight - sums_of(kernels(), own)[..., -1].clamp(min=1e-30).log() for own in examples]
    learnt["log_scale"] = torch.cat(gaps, dim=2).quantile(0.3, dim=2, keepdim=True)

    def loss_at(step: int) -> Tensor:
        own, example = kernels(), examples[step % len(examples)]
        return error(blend(example.near_output, sums_of(own, example), own.log_scale - example.near_weight), example)

    descend(learnt.values(), loss_at, _STEPS, _RATE)
    return kernels()
