"""The transform of every model that was trained with latent attention, whatever its recipe."""

import torch
from torch import Tensor

from kvfold.methods.quant.transforms import KVTransform, output_times, times
from kvfold.models.identity.fingerprint import adapter_settings
from kvfold.models.latent import up_projections
from kvfold.models.probe import LayerShape


class AbsorbedLatent(KVTransform):
    """Multi-head latent attention in its absorbed form (DeepSeek-V2, arXiv 2405.04434).

    The cache has one head. Its key is the part that has a rotary embedding, and its value is the latent. The
    up-projection of keys is folded into the queries, and that of values into the output.
    """

    def __init__(self, shape: LayerShape, module: torch.nn.Module, nope_dim: int) -> None:
        """`nope_dim` is how many channels of a query have no rotary embedding."""
        self.shape, self._module, self._nope_dim = shape, module, nope_dim
        self._has_lora = bool(adapter_settings(module))
        self._take_weights()

    def _take_weights(self) -> None:
        self._keys, values = up_projections(self._module, self.shape.head.value_width, self.shape.group, self._nope_dim)
        self._values, self._lora_settings = values.mT, repr(adapter_settings(self._module))

    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self._has_lora and repr(adapter_settings(self._module)) != self._lora_settings:
            self._take_weights()
        nope, rope = queries.split([self._keys.shape[1], keys.shape[-1]], dim=-1)
        return torch.cat([rope, times(nope, self._keys)], dim=-1), keys, values

    def outward(self, output: Tensor) -> Tensor:
        return output_times(output, self._values)
