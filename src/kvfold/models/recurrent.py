"""The states of a hybrid's recurrent and convolution layers, which kvfold carries along as the model leaves them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.utils.errors import InputError

States = dict[str, Tensor]
"""Each has the rows as its first axis, and is never changed in place. The names are part of the stored formats."""


@dataclass(frozen=True)
class StateShape:
    shape: tuple[int, ...]
    """Of one row."""
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, rows: int) -> Tensor:
        """They take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(rows, *self.shape)


class RecurrentPass:
    """The states during one pass of `count` tokens, of which the last `drafts` may yet be taken back."""

    def __init__(self, before: States, count: int = 0, drafts: int = 0, *, is_stepwise: bool = False) -> None:
        self._before, self._count, self.drafts = before, count, drafts
        self.steps_wanted = count if is_stepwise else drafts
        """The last tokens, which a layer takes one at a time."""
        self._after: States = {}
        self._inputs: dict[str, Tensor] = {}
        self._steps: dict[str, list[Tensor]] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._before)

    def read(self, name: str) -> Tensor | None:
        """A copy, since some layers write to it."""
        if name not in self._after and name in self._before:
            self._after[name] = self._before[name].clone(memory_format=torch.contiguous_format)
        return self._after.get(name)

    def convolve(self, name: str, inputs: Tensor, size: int) -> Tensor:
        """The new inputs of a convolution, after those that it remembers."""
        earlier = self.read(name)
        whole = functional.pad(inputs, (size, 0)) if earlier is None else torch.cat([earlier, inputs], dim=-1)
        self._after[name] = whole[..., -size:].detach().clone()
        if self.drafts:
            self._inputs[name] = whole[..., -size - self.drafts :].detach().clone()
        return whole

    def write(self, name: str, state: Tensor | list[Tensor]) -> Tensor:
        """A list has the states after each of the last tokens."""
        *earlier, self._after[name] = (own.detach() for own in ([state] if isinstance(state, Tensor) else state))
        self._steps[name] = earlier[max(len(earlier) - self.drafts, 0) :]
        return self._after[name]

    @property
    def nbytes(self) -> int:
        """Of what it holds for taking drafts back."""
        steps = (own for every in self._steps.values() for own in every)
        return sum(own.nbytes for own in (*self._after.values(), *self._inputs.values(), *steps))

    def without(self, dropped: int) -> States:
        """The states after all but the last tokens."""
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
