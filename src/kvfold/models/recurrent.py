"""The states of a hybrid's recurrent and convolution layers, which kvfold carries along as the model leaves them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.utils.errors import InputError

States = dict[str, Tensor]
"""Recurrent states by name, each [rows, ...] and never changed in place. The names are part of the stored formats."""


@dataclass(frozen=True)
class StateShape:
    shape: tuple[int, ...]
    """The shape of one row."""
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, rows: int) -> Tensor:
        """Return zeros [rows, ...] as a broadcast view, which takes no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(rows, *self.shape)


class RecurrentPass:
    """The states during one pass of `count` tokens, of which the last `drafts` may yet be taken back."""

    def __init__(self, before: States, count: int = 0, drafts: int = 0, *, is_stepwise: bool = False) -> None:
        self._before, self._count, self.drafts = before, count, drafts
        self.steps_wanted = count if is_stepwise else drafts
        """How many of the last tokens a layer must take one at a time, keeping the state after each."""
        self._after: States = {}
        self._inputs: dict[str, Tensor] = {}
        self._steps: dict[str, list[Tensor]] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._before)

    def read(self, name: str) -> Tensor | None:
        """Return this pass's copy of a state, since some layers write to it in place."""
        if name not in self._after and name in self._before:
            self._after[name] = self._before[name].clone(memory_format=torch.contiguous_format)
        return self._after.get(name)

    def convolve(self, name: str, inputs: Tensor, size: int) -> Tensor:
        """Return a convolution's remembered inputs followed by the new ones, and remember the last `size`."""
        earlier = self.read(name)
        joined = functional.pad(inputs, (size, 0)) if earlier is None else torch.cat([earlier, inputs], dim=-1)
        self._after[name] = joined[..., -size:].detach().clone()
        if self.drafts:
            self._inputs[name] = joined[..., -size - self.drafts :].detach().clone()
        return joined

    def write(self, name: str, state: Tensor | list[Tensor]) -> Tensor:
        """Store a new state and return it. A list holds the states after each of the last tokens."""
        *earlier, self._after[name] = (step.detach() for step in ([state] if isinstance(state, Tensor) else state))
        self._steps[name] = earlier[max(len(earlier) - self.drafts, 0) :]
        return self._after[name]

    @property
    def nbytes(self) -> int:
        """The bytes of the new states, and of what is kept for taking drafts back."""
        steps = (tensor for tensors in self._steps.values() for tensor in tensors)
        return sum(tensor.nbytes for tensor in (*self._after.values(), *self._inputs.values(), *steps))

    def without(self, dropped: int) -> States:
        """Return the states as they were before the last `dropped` tokens."""
        if not dropped:
            return self._before | self._after
        if dropped == self._count:
            return self._before
        states = dict(self._before)
        for name, state in self._after.items():
            if name in self._inputs and dropped <= self.drafts:
                states[name] = self._inputs[name][..., -state.shape[-1] - dropped : -dropped].clone()
            elif dropped <= len(self._steps.get(name, ())):
                states[name] = self._steps[name][-dropped]
            else:
                raise InputError(
                    f"Cannot crop {dropped} tokens: the model's recurrent layers have kept fewer states. Pass "
                    "recurrent_states_to_keep to activate_past_recording()."
                )
        return states
