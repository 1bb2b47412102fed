"""QuaRot's rotation of keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.lazy import torch
from kvfold.methods.quant.transforms import KVTransform, LinearTransform, Modifier, hadamard

if TYPE_CHECKING:
    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape


@dataclass(frozen=True, kw_only=True)
class Rotate(Modifier):
    """A Hadamard matrix spreads large channels over all."""

    name = "rotate"
    slot = "rotation"
    papers = (
        Paper(
            "QuaRot",
            "2404.00456",
            "Ashkboos et al.",
            "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs",
            recipe="rotate+q4",
        ),
    )

    def transform(self, model: ModelContext, layer: int, shape: LayerShape) -> KVTransform:
        keys, values = (hadamard(size).to(shape.device) for size in (shape.head.key_width, shape.head.value_width))
        queries = torch.block_diag(keys, values) if shape.is_latent else keys
        return LinearTransform(shape, queries[None], keys[None], values[None], values[None])
