"""Recorded attention, which the states of `linear` and `less` are fitted to, a layer at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.methods.calibration.study import CalibrationContext, Progress, counted
from kvfold.models.probe import LayerShape
from kvfold.paging.codec import saturate

_QUERIES = 192  # of each passage
_OUTPUT_PROJECTIONS = "o_proj", "out_proj", "dense", "c_proj"


@dataclass(frozen=True)
class Example:
    """Some queries of one passage, with its tokens divided into those that they keep in sight and the others.

    Tensors begin with [KV heads, group, queries], except for the tokens' [KV heads, tokens].
    """

    places: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    is_offloaded: Tensor
    near_output: Tensor
    near_weight: Tensor
    """A log-sum-exp, as is `far_weight`."""
    far_weight: Tensor
    output: Tensor


class Recording:
    """One layer on many passages, in 16 bits."""

    def __init__(self) -> None:
        self._passages: list[list[Tensor]] = []

    def add(self, module: torch.nn.Module, options: tuple[float, float, Tensor | None], tensors: list[Tensor]) -> None:
        self._module, self._options = module, options
        self._passages.append(tensors)

    def examples(self, is_offloaded: Callable[[int, Tensor], Tensor]) -> list[Example]:
        """`is_far(passage, places)` is [KV heads or 1, 1, queries, tokens]. Queries that see all are left out."""
        found, (scale, softcap, sinks) = [], self._options
        for number, (places, *sides) in enumerate(self._passages):
            far = is_offloaded(number, places)
            if not (counts := far.any(-1).all(0)[0]).any():
                continue
            places, far, (queries, keys, values) = places[counts], far[:, :, counts], (own.float() for own in sides)
            queries = queries.unflatten(0, (len(keys), -1))[:, :, counts]
            scores = queries @ keys.unsqueeze(1).mT * scale
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            scores.masked_fill_(torch.arange(keys.shape[1], device=keys.device) > places[:, None], -math.inf)
            near = scores.masked_fill(far, -math.inf)
            near_weight, far_weight = near.logsumexp(-1), scores.masked_fill(~far, -math.inf).logsumexp(-1)
            if sinks is not None:
                near_weight = near_weight.logaddexp(sinks.float().view(len(keys), -1, 1))
            near_output, output = (
                (own - weight.unsqueeze(-1)).clamp_(min=-60).exp_() @ values.unsqueeze(1)
                for own, weight in ((near, near_weight), (scores, near_weight.logaddexp(far_weight)))
            )
            found.append(Example(places, queries, keys, values, far, near_output, near_weight, far_weight, output))
        return found

    def error(self, shape: LayerShape) -> Callable[[Tensor, Example], Tensor]:
        """The mean square error of an output, after the layer's output projection if it has a plain one."""
        heads, width, dtype = shape.kv_heads * shape.group, shape.head.value_width, getattr(torch, shape.head.dtype)
        matrix = torch.eye(heads * width, device=shape.device)
        for name in _OUTPUT_PROJECTIONS:
            if isinstance(projection := getattr(self._module, name, None), torch.nn.Module):
                # From its outputs, so that quantised weights will do.
                mapped = projection(functional.pad(matrix, (0, 0, 0, 1)).to(dtype)).float()
                matrix = mapped[:-1] - mapped[-1]
                break

        def error(output: Tensor, example: Example) -> Tensor:
            return ((output - example.output)[..., :width].permute(2, 0, 1, 3).flatten(1) @ matrix).square().mean()

        return error


def record(study: CalibrationContext, passages: Tensor, progress: Progress, end: float) -> dict[int, Recording]:
    found: dict[int, Recording] = defaultdict(Recording)
    for passage in counted(passages, progress, 0, end):
        places = torch.randperm(len(passage), generator=study.random)[:_QUERIES].sort().values
        for call, (queries, keys, values) in study.trace(passage):
            own = places.to(keys.device)
            sides = (saturate(side[0], torch.float16) for side in (queries[:, :, own], keys, values))
            found[call.layer].add(call.module, (call.scale, call.softcap, call.sink_logits), [own, *sides])
    return dict(found)
