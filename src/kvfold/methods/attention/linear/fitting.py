"""Fits the feature maps of `linear` to the attention of the frozen model."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.methods.attention.linear import Linear
from kvfold.methods.attention.linear.state import Maps
from kvfold.methods.calibration.context import CalibrationContext, Fit, TrialCache
from kvfold.methods.calibration.examples import Example, OutputError
from kvfold.methods.calibration.fitting import SINK_TOKENS, descend, ridge, spread_of
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.utils.errors import InputError

_STEPS, _RATE = 160, 0.1
_PASSAGES = 12
_JUDGED_TOKENS = 768  # after the first window of a held-out passage
_FIRST_DECAY = 2**-8


def fit_linear(method: Linear, context: CalibrationContext) -> Fit:
    """Return each layer's maps, and as `loss` the KL divergence when only that layer is converted."""
    passages, least = context.some_passages(_PASSAGES + 1), 2 * (method.window + SINK_TOKENS)
    if passages.shape[1] < least:
        raise InputError(f"To fit {method}, give a context and a text of at least {least:,} tokens.")

    def is_dropped(_: int, positions: Tensor) -> Tensor:
        tokens = torch.arange(passages.shape[1], device=positions.device)
        return ((tokens >= SINK_TOKENS) & (tokens <= positions[:, None] - method.window))[None, None]

    fit, recordings = {}, context.record(passages[: max(len(passages) - 1, 1)], end=0.15)
    for layer in context.counted(recordings, begin=0.15, end=0.8):
        shape, recording = context.spec.layers[layer], recordings.pop(layer)
        examples = [_unrotated(example, context.rotaries[layer]) for example in recording.examples(is_dropped)]
        fit[layer] = vars(_train(method, context, shape, examples, recording.error(shape)))

    def log_probs(cache: TrialCache) -> Tensor:
        logits = cache.logits(passages[-1, : method.window + _JUDGED_TOKENS])
        return logits[method.window :: 4].float().log_softmax(-1)

    baseline, one_layer = log_probs(context.cache()), dataclasses.replace(method, layers=1, prefix=SINK_TOKENS)
    losses = {}
    for layer in context.counted(fit, begin=0.8):
        ranked_first = {other: {**maps, "loss": torch.tensor([other != layer])} for other, maps in fit.items()}
        converted = log_probs(context.cache(one_layer, fit=ranked_first))
        losses[layer] = functional.kl_div(converted, baseline, reduction="batchmean", log_target=True).clamp(min=0)
    return {layer: {**maps, "loss": losses[layer].view(1)} for layer, maps in fit.items()}


def _unrotated(example: Example, rotary: Rotary) -> Example:
    keys = rotary.unrotate(example.keys, torch.arange(example.keys.shape[1]))
    return dataclasses.replace(example, queries=rotary.unrotate(example.queries, example.positions), keys=keys)


def _standardised(vectors: Tensor) -> Callable[[Tensor], Tensor]:
    """Return what turns an affine map of these vectors, centred and of length about 1, into one of the raw vectors."""
    mean = vectors.mean(-2, keepdim=True)
    scale = 1 / (spread_of(vectors - mean).mT * math.sqrt(vectors.shape[-1]))

    def fold(weights: Tensor) -> Tensor:
        linear = weights[..., :-1, :] * scale
        return torch.cat([linear, weights[..., -1:, :] - mean @ linear], dim=-2)

    return fold


def _train(
    method: Linear, context: CalibrationContext, shape: LayerShape, examples: list[Example], error: OutputError
) -> Maps:
    queries, half = torch.cat([example.queries for example in examples], dim=2), method.features // 2
    for_queries, for_keys = _standardised(queries), _standardised(examples[0].keys[:, SINK_TOKENS:])
    learnt = Maps(**{name: torch.zeros(size, device=shape.device) for name, size in Maps.shapes(method, shape).items()})
    for weights in (learnt.queries, learnt.keys):
        weights[..., :-1, :half] = 0.5 * context.normal(*weights[..., :-1, :half].shape, device=shape.device)
    learnt.queries[..., -1, half + 1 :] = math.log(math.e - 1)  # every level starts with a weight of 1
    learnt.decay[:] = math.log(_FIRST_DECAY)
    gate, powers = torch.zeros_like(learnt.queries), torch.zeros_like(learnt.powers)

    def current() -> Maps:
        folded = for_queries(learnt.queries) + gate, for_keys(learnt.keys)
        return Maps(*folded, powers + 0.1 * learnt.powers, learnt.decay)

    def read_state(maps: Maps, example: Example) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sums, the gates and the logarithms of the counts, as `Maps.merge` takes them."""
        seen = example.positions - method.window + 1 - SINK_TOKENS
        features, gates, levels = maps.of_queries(example.queries)
        tokens = maps.of_tokens(example.keys[:, SINK_TOKENS:], example.values[:, SINK_TOKENS:])
        return maps.form(method.kind).parallel(features, levels, seen, *tokens), gates, seen.log()

    # The gate starts as a regression of the share of attention that the dropped tokens really have.
    sums, _, log_counts = zip(*(read_state(current(), example) for example in examples), strict=True)
    kept = torch.cat([example.kept_weight for example in examples], dim=2)
    dropped = torch.cat([example.dropped_weight for example in examples], dim=2)
    inputs = torch.cat([queries, -kept.unsqueeze(-1), -torch.cat(log_counts).expand_as(kept).unsqueeze(-1)], dim=-1)
    weights = ridge(inputs, dropped - kept - torch.cat(sums, dim=2)[..., -1].log())
    gate[..., :-1, half], powers[:], gate[..., -1, half] = weights[..., :-3], weights[..., -3:-1], weights[..., -1]

    def loss_at(step: int) -> Tensor:
        maps, example = current(), examples[step % len(examples)]
        return error(maps.merge(example.kept_output, example.kept_weight, *read_state(maps, example)), example)

    descend(vars(learnt).values(), loss_at, _STEPS, _RATE)
    return current()
