"""A forward pass's new keys and values, between attention and storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.models.recurrent import RecurrentPass, States
from kvfold.paging.indexing import Mask

_TOKEN_AXIS = 3


@dataclass(frozen=True)
class LayerTokens:
    """New tokens' tensors, each [rows, layers, heads, tokens, ...]. Queries are kept only if a method needs them."""

    keys: Tensor
    values: Tensor
    queries: Tensor | None = None
    """float32, and multiplied by the model's scale."""
    log_sum_exp: Tensor | None = None
    routed: Tensor | None = None
    """For a layer that some tokens skip: a CPU mask of those that did not, with size 1 on the heads axis."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def map(self, change: Callable[[Tensor], Tensor]) -> "LayerTokens":
        return LayerTokens(**{name: change(tensor) for name, tensor in self.tensors().items()})

    def layer(self, layer_in_group: int) -> "LayerTokens":
        return self.map(lambda tensor: tensor[:, layer_in_group : layer_in_group + 1])

    def part(self, tokens: slice) -> "LayerTokens":
        return self.map(lambda tensor: tensor[:, :, :, tokens])

    @staticmethod
    def join(parts: Sequence["LayerTokens"], axis: int = _TOKEN_AXIS) -> "LayerTokens":
        names = parts[0].tensors()
        return LayerTokens(**{name: torch.cat([getattr(part, name) for part in parts], dim=axis) for name in names})


@dataclass(frozen=True)
class PendingTokens:
    """Tokens that have been attended to, and are not yet in pages."""

    valid: Mask
    """[rows, tokens]"""
    groups: list[LayerTokens]
    is_prefill: bool
    recurrent: RecurrentPass
    dropped: int = 0
    """How many of the pass's last tokens a crop has taken back."""

    @property
    def states(self) -> States:
        return self.recurrent.without(self.dropped)

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.groups) + self.recurrent.nbytes

    def first(self, count: int) -> "PendingTokens":
        """Return only the first `count` tokens, as after a crop."""
        groups, dropped = [group.part(slice(count)) for group in self.groups], self.valid.shape[1] - count
        return PendingTokens(self.valid[:, :count], groups, self.is_prefill, self.recurrent, self.dropped + dropped)


Observer = Callable[[int, LayerTokens], None]
"""Takes a layer's index and its tokens, once the pass is done with them."""
