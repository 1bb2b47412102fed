"""Multi-head latent attention in its absorbed form (DeepSeek-V2, arXiv 2405.04434).

The cache has one head. Its key is the part that has a rotary embedding, and its value the latent. A query has a part
for each: the up-projection of keys is folded into it, and that of values into the output.
"""

import dataclasses

import torch
from torch import Tensor

from kvfold.methods.quant.adapters.base import Adapter, output_times, times
from kvfold.models.identity.fingerprint import adapter_settings
from kvfold.models.latent import up_projections
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.codec import saturate


class Absorbed(Adapter):
    """For a model that was trained so."""

    def __init__(self, shape: LayerShape, module: torch.nn.Module, plain_width: int) -> None:
        self.shape, self._module, self._plain_width = shape, module, plain_width
        self._has_adapters = bool(adapter_settings(module))
        self._take_weights()

    def _take_weights(self) -> None:
        self._keys, values = up_projections(
            self._module, self.shape.head.value_width, self.shape.group, self._plain_width
        )
        self._values, self._settings = values.mT, repr(adapter_settings(self._module))

    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self._has_adapters and repr(adapter_settings(self._module)) != self._settings:
            self._take_weights()
        plain, rotary = queries.split([self._keys.shape[1], keys.shape[-1]], dim=-1)
        return torch.cat([rotary, times(plain, self._keys)], dim=-1), keys, values

    def outward(self, output: Tensor) -> Tensor:
        return output_times(output, self._values)


class Converted(Adapter):
    """For any other. Matrices are [KV heads, channels, out], from keys as they were before the rotary embedding."""

    needs_positions = True

    def __init__(
        self,
        shape: LayerShape,
        rotary: Rotary,
        *,
        rope: Tensor,
        keys: Tensor,
        values: Tensor,
        balance: Tensor,
        frequencies: Tensor,
    ) -> None:
        head = dataclasses.replace(shape.head, key_width=rope.shape[-1], value_width=keys.shape[-1])
        self.shape = dataclasses.replace(
            shape, head=head, kv_heads=1, group=shape.kv_heads * shape.group, is_latent=True
        )
        self._own, self.rotary = rotary, Rotary(rotary.frequencies[frequencies.long().cpu()])
        self._queries, self._output = torch.cat([rope, keys * balance], dim=-1), values.mT.contiguous()
        self._keys, self._values = torch.cat([rope, keys / balance], dim=-1).flatten(0, 1), values.flatten(0, 1)

    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert positions is not None
        asked, count = positions[..., -queries.shape[2] :], self.shape.head.key_width
        turned = self.rotary.rotate(times(self._own.unrotate(queries, asked), self._queries), asked)
        both = self._own.unrotate(keys, positions).transpose(1, 2).flatten(2) @ self._keys
        latent = both[..., count:] + values.float().transpose(1, 2).flatten(2) @ self._values
        rotary = self.rotary.rotate(both[:, None, :, :count], positions)
        return (
            saturate(turned, queries.dtype),
            saturate(rotary, keys.dtype),
            saturate(latent.unsqueeze(1), values.dtype),
        )

    def outward(self, output: Tensor) -> Tensor:
        return output_times(output, self._output)
