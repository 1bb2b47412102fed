"""`dejavu`: computes the rows and the columns of the chosen heads and neurons, and no others."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kvfold.methods.attention import DejaVu
from kvfold.methods.attention.readers.base import Reader
from kvfold.models.forward_context import ModuleOverrides
from kvfold.models.module_overrides import Units
from kvfold.models.narrow import product

if TYPE_CHECKING:
    from kvfold.cache.forward_batch import ForwardBatch

_NEURON_STEP = 16  # that the native product takes


@dataclass(frozen=True)
class Predictor:
    inner: Tensor
    outer: Tensor
    bias: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        """For each unit, the logit that it matters."""
        return torch.addmm(self.bias, hidden.float() @ self.inner, self.outer)


class _Choice:
    """The units of one pass, from the first matrix that makes them to the one that takes them."""

    def __init__(self, units: Units, predictor: Predictor, count: int, tell: Callable[[Tensor], None] | None) -> None:
        self._units, self._predictor, self._count, self._tell = units, predictor, count, tell
        self._chosen: Tensor | None = None

    def _channels(self, chosen: Tensor, total: int) -> Tensor:
        each = total // self._units.count
        return chosen if each == 1 else (chosen[:, None] * each + torch.arange(each, device=chosen.device)).flatten()

    def make(self, module: torch.nn.Linear, _: object, hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2)
        if self._chosen is None:
            self._chosen = self._predictor(rows).topk(self._count, sorted=False).indices.sort().values
            if self._tell:
                self._tell(self._chosen)
        output = rows.new_zeros(len(rows), module.out_features)
        for row, own, chosen in zip(output, rows, self._chosen, strict=True):
            channels = self._channels(chosen, module.out_features)
            made = product(module, own, module.weight.index_select(0, channels))
            row[channels] = (made if module.bias is None else made + module.bias[channels]).to(row.dtype)
        return output.view(*hidden.shape[:-1], -1)

    def take(self, module: torch.nn.Linear, _: object, units: Tensor) -> Tensor:
        assert self._chosen is not None
        rows = []
        for own, chosen in zip(units.flatten(0, -2), self._chosen, strict=True):
            channels = self._channels(chosen, module.in_features)
            columns = module.weight.gather(1, channels.expand(module.out_features, -1))
            rows.append(product(module, own[channels], columns))
        output = torch.stack(rows).view(*units.shape[:-1], -1)
        return output if module.bias is None else output + module.bias


class DejaVuReader(Reader):
    def __init__(
        self, part: DejaVu, units: dict[tuple[int, str], tuple[Units, Predictor]], full: frozenset[int]
    ) -> None:
        """`units` are by layer, and "heads" or "neurons"."""
        self._sparse = []
        for (layer, kind), (own, predictor) in units.items():
            step = 1 if kind == "heads" else _NEURON_STEP
            count = step * math.ceil(getattr(part, kind) * own.count / step - 1e-9)
            if count < own.count:
                self._sparse.append((layer, kind, own, predictor, count))
        # All the full layers, so that they stay one group and an allocator sees them together.
        self.layers, self.is_sparse = full, any(kind == "heads" for _, kind, *_ in self._sparse)

    def overrides(self, batch: "ForwardBatch", *, is_decoding: bool) -> ModuleOverrides:
        def tell(layer: int, heads: int, chosen: Tensor) -> None:
            asking = np.zeros((len(chosen), heads), bool)
            np.put_along_axis(asking, chosen.cpu().numpy(), True, axis=1)
            batch.select_heads(layer, asking)

        found: ModuleOverrides = {}
        for layer, kind, units, predictor, count in self._sparse if is_decoding else ():
            choice = _Choice(
                units, predictor, count, functools.partial(tell, layer, units.count) if kind == "heads" else None
            )
            found |= {own: functools.partial(choice.make, own) for own in units.makers}
            found[units.taker] = functools.partial(choice.take, units.taker)
        return found
