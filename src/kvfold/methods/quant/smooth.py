"""SmoothAttention, from QServe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.calibration.fitting import Sums
from kvfold.methods.lazy import torch
from kvfold.methods.quant.transforms import KVTransform, LinearTransform, Modifier

if TYPE_CHECKING:
    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import ModelContext
    from kvfold.models.probe import LayerShape

_LEAST_MAGNITUDE = 1e-3  # of a head's largest


@dataclass(frozen=True, kw_only=True)
class Smooth(Modifier):
    """Large key channels are scaled down, and the same channels of the queries up."""

    name = "smooth"
    slot = "key scaling"
    papers = (
        Paper(
            "SmoothAttention",
            "2405.04532",
            "Lin et al.",
            "QServe: W4A8KV4 Quantization and System Co-design for Efficient LLM Serving",
            recipe="smooth+q4",
            aliases=("QServe",),
        ),
    )
    calibrated_as = "smooth"
    mla_conflict = "is fitted to ordinary keys"

    alpha: float = 0.5
    centre: bool = True
    """Also subtracts each head's mean key, which softmax does not notice."""

    def check(self) -> None:
        self.require("alpha", 0 <= self.alpha <= 1, "from 0 to 1")

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Find the least, the mean and the greatest number of each key channel."""
        by_layer = {layer: Sums() for layer in context.spec.layers}
        for sample in context.samples(by_layer):
            sums, keys = by_layer[sample.layer], sample.keys[..., : context.spec.layers[sample.layer].head.key_width]
            low, high = keys.aminmax(dim=1)
            sums.update(low=low.minimum(sums.get("low", low)), high=high.maximum(sums.get("high", high)))
            sums.add(total=keys.sum(1))
        return {
            layer: {"keys": torch.stack([sums["low"], sums["total"].float() / context.tokens, sums["high"]])}
            for layer, sums in by_layer.items()
        }

    def transform(self, model: ModelContext, layer: int, shape: LayerShape) -> KVTransform:
        low, mean, high = model.fitted(self, layer, "keys", 3, shape.kv_heads, shape.head.key_width)
        # A cap on the logits, or a sink logit, would notice the shift.
        mean = mean if self.centre and not shape.softcap and not shape.has_sinks else torch.zeros_like(mean)
        largest = torch.maximum(high - mean, mean - low)
        first, second = model.rotaries[layer].pairs
        largest[:, first] = largest[:, second] = torch.maximum(largest[:, first], largest[:, second])
        factors = largest.clamp(min=_LEAST_MAGNITUDE * largest.amax(1, keepdim=True) + 1e-6) ** self.alpha
        return LinearTransform(shape, factors.diag_embed(), (1 / factors).diag_embed(), mean_key=mean.unsqueeze(1))
