"""Adapters that are an invertible matrix on each side: `smooth`, `rotate`, and the value basis of `mixed`."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.methods.quant import Smooth
from kvfold.methods.quant.adapters.base import Adapter, output_times, times
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.codec import saturate

_LEAST_MAGNITUDE = 1e-3  # of a head's largest


@dataclass(eq=False)
class Linear(Adapter):
    """Matrices are [KV heads or 1, in, out], and None changes nothing."""

    shape: LayerShape
    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    output: Tensor | None = None
    mean_key: Tensor | None = None

    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        centred = keys if self.mean_key is None else keys - self.mean_key
        return times(queries, self.queries), saturate(times(centred, self.keys), keys.dtype), times(values, self.values)

    def outward(self, output: Tensor) -> Tensor:
        return output_times(output, self.output)


def hadamard(width: int) -> Tensor:
    """Sylvester's, orthonormal, in blocks of the largest power of two that divides the width."""
    block = torch.ones(1, 1)
    while width % (2 * len(block)) == 0:
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), block)
    return torch.kron(torch.eye(width // len(block)), block / len(block) ** 0.5)


def rotation(shape: LayerShape) -> Linear:
    keys, values = (hadamard(width).to(shape.device) for width in (shape.head.key_width, shape.head.value_width))
    queries = torch.block_diag(keys, values) if shape.is_latent else keys  # type: ignore[no-untyped-call, unused-ignore]
    return Linear(shape, queries[None], keys[None], values[None], values[None])


def smoothing(part: Smooth, shape: LayerShape, rotary: Rotary, low: Tensor, mean: Tensor, high: Tensor) -> Linear:
    """From each key channel's range and mean, [KV heads, channels]."""
    # A cap on the logits, or a sink's, would notice the shift.
    mean = mean if part.centre and not shape.softcap and not shape.has_sinks else torch.zeros_like(mean)
    largest = torch.maximum(high - mean, mean - low)
    first, second = rotary.pairs
    largest[:, first] = largest[:, second] = torch.maximum(largest[:, first], largest[:, second])
    factors = largest.clamp(min=_LEAST_MAGNITUDE * largest.amax(1, keepdim=True) + 1e-6) ** part.alpha
    return Linear(shape, factors.diag_embed(), (1 / factors).diag_embed(), mean_key=mean.unsqueeze(1))


def value_basis(shape: LayerShape, basis: Tensor, inverse: Tensor) -> Linear:
    """The matrices are as wide as pages are."""
    width = shape.head.value_width
    wider = dataclasses.replace(shape, head=dataclasses.replace(shape.head, value_width=basis.shape[-1]))
    return Linear(wider, values=basis[:, :width].contiguous(), output=inverse[..., :width].contiguous())
