"""One forward pass over several caches, whose new tokens lie side by side in a single row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.cache.contents import Contents
from kvfold.cache.driver import deferred_tokens
from kvfold.cache.intake import Intake
from kvfold.errors import UnsupportedModelError
from kvfold.models.inputs import narrowed
from kvfold.models.probe import ModelSpec, find_models
from kvfold.models.recurrent import RecurrentPass
from kvfold.models.routing import AttentionCall, RoutedCache, Shortcut, TapedLayer
from kvfold.models.steering import Overrides
from kvfold.recipe import Recipe
from kvfold.serving.caches import Caches


class Segment:
    """A chunk of one prompt, or one token for each row of the decoding batch."""

    def __init__(self, caches: Caches, contents: Contents, ids: list[int], prompt: int | None = None) -> None:
        self.ids, self._rows = ids, contents.timeline.rows
        self._is_apart = contents.blueprint.runs_apart
        count, held = len(ids) // self._rows, contents.timeline.live_counts.tolist()
        self.positions = held if count == 1 else list(range(held[0], held[0] + count))
        valid, self._quota = caches.prepare(contents, count, prompt)
        self._intake = Intake(contents, valid, self._deferred(contents, count, prompt), self._quota)
        self._forward = self._intake.forward(None if prompt is None else np.array([prompt]))

    def _deferred(self, contents: Contents, count: int, prompt: int | None) -> int:
        return deferred_tokens(contents, count)

    def tell_of_layers(self, on_stored: Callable[[Contents, int], None]) -> None:
        """If the pass is long enough to store each layer as it goes."""
        self._intake.on_stored = on_stored

    def attend(self, call: AttentionCall, begin: int) -> Tensor:
        count = len(self.ids)
        if self._is_apart or call.keys.shape[::2] == (self._rows, count // self._rows):
            return self._forward.attend(call)
        tensors = [tensor.narrow(2, begin, count) for tensor in (call.queries, call.keys, call.values)]
        if self._rows == count:  # these wait until the pass ends, and a view would keep a prompt's chunk alive too
            tensors[1:] = map(Tensor.clone, tensors[1:])
        if self._rows > 1:
            tensors = [tensor.transpose(0, 2) for tensor in tensors]
        inputs = call.inputs and narrowed(call, begin, self._rows, count // self._rows)
        own = dataclasses.replace(call, queries=tensors[0], keys=tensors[1], values=tensors[2], inputs=inputs)
        output = self._forward.attend(own)
        return output.transpose(0, 1) if self._rows > 1 else output

    def store(self) -> Contents:
        """The contents with the new tokens. If this fails, those that it was given may no longer be intact."""
        contents, pending = self._intake.finish()
        if pending:
            contents.store_pending(pending, self._quota)
        return contents


class _Packed(RoutedCache):
    def __init__(self, spec: ModelSpec, segments: Sequence[Segment], fillers: int) -> None:
        super().__init__(spec.windows, may_be_latent=bool(spec.latents))
        self._segments, self._fillers = segments, fillers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def _overrides(self) -> Overrides:
        return self._segments[0]._forward.overrides()

    def _takes_tapes(self) -> bool:
        return self._announced is not None and not self._segments[0]._intake.contents.blueprint.recipe.routing

    def _shortcut(self, layer: TapedLayer) -> Shortcut | None:
        return self._segments[0]._forward.shortcut(layer) if len(self._segments) + self._fillers == 1 else None

    def _accept(self, layer: TapedLayer, kept: Tensor, place: int) -> None:
        self._segments[0]._forward.accept(layer, kept, place)

    def _recurrent(self) -> RecurrentPass:
        return self._segments[0]._intake.recurrent

    def _attend(self, call: AttentionCall) -> Tensor:
        call.check()
        outputs, begin = [], 0
        for segment in self._segments:
            outputs.append(segment.attend(call, begin))
            begin += len(segment.ids)
        if self._fillers:
            outputs[-1] = functional.pad(outputs[-1], (0, 0, 0, 0, 0, self._fillers))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def run(caches: Caches, segments: Sequence[Segment], wanted: list[int], *, is_long: bool = False) -> Tensor:
    """The float32 logits at the `wanted` places of the row. The segments have then to be stored.

    `is_long` asks for the rotary frequencies of a text that reaches `caches.long_from`. The model chooses them by the
    last position in the pass, so if no token lies that far, a filler does.
    """
    if not caches.template._blueprint.runs_apart:
        needs_filler = is_long and max(max(segment.positions) for segment in segments) < caches.long_from - 1
        return _run(caches, segments, wanted, 1, int(needs_filler))
    logits, begin = [], 0
    for segment in segments:
        own = [place - begin for place in wanted if 0 <= place - begin < len(segment.ids)]
        logits.append(_run(caches, [segment], own, segment._rows))
        begin += len(segment.ids)
    return torch.cat(logits)


def inputs_of(caches: Caches, segments: Sequence[Segment], rows: int, fillers: int = 0) -> dict[str, Any]:
    """For the model's `forward`."""
    spec = caches.template._spec
    ids, positions = (
        [number for segment in segments for number in getattr(segment, name)] for name in ("ids", "positions")
    )
    ids, positions = ids + ids[-1:] * fillers, positions + [caches.long_from - 1] * fillers
    device = next(iter(spec.layers.values())).device
    ids_and_positions = torch.tensor([ids, positions], device=device).view(2, rows, -1)
    cache = _Packed(spec, segments, fillers)
    return {"input_ids": ids_and_positions[0], "position_ids": ids_and_positions[1], "cache": cache, "use_cache": True}


def _run(caches: Caches, segments: Sequence[Segment], wanted: list[int], rows: int, fillers: int = 0) -> Tensor:
    inputs = inputs_of(caches, segments, rows, fillers)
    ids = inputs.pop("input_ids")
    # A number would let some models skip the other tokens' last layers, and no segment could tell which are its own.
    kept = 0 if len(wanted) == ids.numel() or rows > 1 else torch.tensor(wanted or [0], device=ids.device)
    logits: Tensor = caches.template._model(ids, **inputs, logits_to_keep=kept).logits.flatten(0, 1)
    return (logits if len(logits) == len(wanted) else logits[wanted]).float()


@torch.inference_mode()
def check_packing(model: torch.nn.Module) -> None:
    """Refuses a model for which a token's place in the row counts, and not the position that it is given."""
    caches, text, other = Caches(model, Recipe(), 0, None), [3, 4, 5, 6, 7], [8, 9, 2, 8, 9, 2, 8, 9, 2]
    whole = find_models(model)[0]
    if whole.get_output_embeddings() is None:
        raise UnsupportedModelError(f"{type(whole).__name__} gives no logits. Load it with AutoModelForCausalLM.")
    expected = run(caches, [Segment(caches, caches.empty(), text, len(text))], [len(text) - 1])
    run(caches, [begun := Segment(caches, caches.empty(), text[:-1], len(text))], [])
    segments = [Segment(caches, caches.empty(), other, len(other)), Segment(caches, begun.store(), text[-1:])]
    found = run(caches, segments, [len(other)])
    tolerance = 1e-2 if whole.dtype == torch.float32 else 0.25
    if (found - expected).norm() > tolerance * expected.norm():
        raise UnsupportedModelError(
            f"An engine cannot run {type(whole).__name__}: its logits change when requests share a pass. "
            "kvfold.Cache still works with it."
        )
