"""Moves keys between positions with the model's own rotary embedding."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvfold.models.probe import ModelSpec, context_length, describe, find_models, watch
from kvfold.utils.devices.copies import send
from kvfold.utils.errors import UnsupportedModelError

_TRIAL_POSITIONS = (0, 1, 29, 500)
_TOLERANCE = 0.05  # of the keys' norm, which leaves room for bfloat16


@dataclass(frozen=True)
class Rotary:
    """A pure rotation of the leading channels. Any amplitude factor, such as YaRN's, stays in the keys.

    A model whose frequencies depend on the length is described as it is for short texts.
    """

    frequencies: Tensor
    """float64, one for each pair of channels. Empty for a layer without positions."""
    interleaved: bool = False
    """Whether a pair is two neighbours, or one channel from each half."""

    @property
    def pairs(self) -> tuple[slice, slice]:
        """The first channel of each pair, and the second."""
        count = len(self.frequencies)
        return (
            (slice(0, 2 * count, 2), slice(1, 2 * count, 2))
            if self.interleaved
            else (slice(count), slice(count, 2 * count))
        )

    def rotate(self, keys: Tensor, positions: Tensor) -> Tensor:
        """Return float32 keys [..., tokens, head_dim], moved on by `positions` [..., tokens], which may be negative."""
        return self.turning(positions, keys.device)(keys)

    def turning(self, positions: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
        """Return `rotate` for these positions as a function, so that many tensors share the angles."""
        # In float32, the angles of a long text would be off by more than the keys' own rounding.
        angles = positions.cpu().double().unsqueeze(-1) * self.frequencies
        cos, sin = send(angles.cos().float(), device), send(angles.sin().float(), device)
        return lambda keys: self._apply(keys, cos, sin)

    def rotate_on_average(self, vectors: Tensor, positions: range) -> Tensor:
        """Apply the mean of the rotations to these positions. That shrinks the channels that turn fast."""
        angles = torch.tensor(positions, dtype=torch.float64).unsqueeze(-1) * self.frequencies
        cos, sin = (send(factors.mean(0).float(), vectors.device) for factors in (angles.cos(), angles.sin()))
        return self._apply(vectors, cos, sin)

    def _apply(self, keys: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = self.pairs
        rotated = keys.to(torch.float32, copy=True)
        rotated[..., first] = keys[..., first] * cos - keys[..., second] * sin
        rotated[..., second] = keys[..., second] * cos + keys[..., first] * sin
        return rotated

    def unrotate(self, keys: Tensor, positions: Tensor) -> Tensor:
        return self.rotate(keys, -positions)


NO_ROTARY = Rotary(torch.empty(0, dtype=torch.float64))
_rotaries: weakref.WeakKeyDictionary[PreTrainedModel, tuple[ModelSpec, dict[int, Rotary]]] = weakref.WeakKeyDictionary()


def find_rotaries(model: object, *, or_none: bool = False) -> dict[int, Rotary]:
    """Return each caching layer's rotation, chosen among the model's frequencies by what it does to real keys.

    A token on its own has the same hidden states at every position, so its keys differ by just the rotation.
    With `or_none`, a model without a rotary embedding gets rotations that do nothing, and is not refused.
    """
    spec = describe(model)
    whole, decoder = find_models(model)
    if or_none and not any(name.endswith("inv_freq") for name, _ in decoder.named_buffers()):
        return dict.fromkeys(spec.layers, NO_ROTARY)
    if whole not in _rotaries or _rotaries[whole][0] is not spec:
        _rotaries[whole] = spec, _match_rotaries(whole, decoder, spec)
    return _rotaries[whole][1]


def _match_rotaries(whole: PreTrainedModel, decoder: PreTrainedModel, spec: ModelSpec) -> dict[int, Rotary]:
    last = min(filter(None, (context_length(decoder.config), spec.restart_length, max(_TRIAL_POSITIONS) + 1))) - 1
    positions = torch.tensor(_TRIAL_POSITIONS, device=whole.device).clamp(max=last).unsqueeze(1)
    # Not the padding token, whose embedding may be zero.
    token = 2 if getattr(decoder.config, "pad_token_id", None) == 3 else 3
    calls = watch(whole, len(spec.windows), input_ids=torch.full_like(positions, token), position_ids=positions)
    candidates = [NO_ROTARY] + [
        Rotary(buffer.to("cpu", torch.float64), interleaved)
        for name, buffer in decoder.named_buffers()
        if name.endswith("inv_freq") and "original" not in name
        for interleaved in (False, True)
    ]
    rotaries = {}
    for call in calls:
        keys = call.keys.float()
        fitting = [rotary for rotary in candidates if 2 * len(rotary.frequencies) <= keys.shape[-1]]
        errors = [float((rotary.unrotate(keys, positions.unsqueeze(1)) - keys[:1]).norm()) for rotary in fitting]
        if min(errors) > _TOLERANCE * float(keys.norm()):
            raise UnsupportedModelError(
                f"kvfold cannot move the keys of {type(whole).__name__} to other positions: in layer {call.layer} "
                "they do not depend on position by a rotary embedding alone."
            )
        rotaries[call.layer] = fitting[errors.index(min(errors))]
    return rotaries
