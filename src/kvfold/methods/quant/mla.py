"""Multi-head latent attention, and TransMLA's conversion of a model to it, without the fine-tuning."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Method, ModelTraits, Paper
from kvfold.methods.calibration.fitting import Sums, principal_axes
from kvfold.methods.lazy import codec, torch
from kvfold.methods.quant.transforms import KVTransform, output_times, times
from kvfold.paging.layout import MAX_WIDTH, HeadShape
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import ModelContext
    from kvfold.methods.recipe import Recipe
    from kvfold.models.probe import LayerShape
    from kvfold.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class MLA(Method):
    """With a rank, it converts an ordinary model. Without, it only states that the model has latent attention."""

    name = "mla"
    slot = "latent conversion"
    family = "Compression"
    papers = (
        Paper(
            "MLA",
            "2405.04434",
            "DeepSeek-AI",
            "DeepSeek-V2: A Strong, Economical, and Efficient Mixture-of-Experts Language Model",
            aliases=("Multi-head latent attention", "DeepSeek-V2"),
        ),
        Paper(
            "TransMLA",
            "2502.07864",
            "Meng et al.",
            "TransMLA: Multi-Head Latent Attention Is All You Need",
            recipe="mla(rank=128)",
        ),
    )
    is_lossless = True  # the cache holds all of the converted model's latents
    changes_prefill = True

    rank: int | None = None
    """The size of a token's latent in each layer."""
    rope: int | None = None
    """The key channels that keep their rotary embedding. By default, as many as one head has."""
    fold: int | None = None
    """How many neighbouring frequencies count as one. By default, the fewest that `rope` allows."""

    def check(self) -> None:
        for option in ("rank", "rope", "fold"):
            self.require(option, getattr(self, option) in (None, *range(1, MAX_WIDTH + 1)), f"from 1 to {MAX_WIDTH}")
        self.require("rank", bool(self.rank or not (self.rope or self.fold)), "given with rope and fold")

    def check_recipe(self, recipe: Recipe) -> None:
        recipe.check_supports_mla()

    def check_model(self, model: ModelTraits) -> None:
        if model.has_mla and self.rank:
            raise RecipeError("This model has latent attention already, so mla takes no rank.")
        if not model.has_mla and not self.rank:
            raise RecipeError("This model was not trained with latent attention. To convert it, write mla(rank=...).")

    def latent_head(self, head: HeadShape) -> HeadShape | None:
        return HeadShape(self.rope or head.key_width, self.rank, head.dtype) if self.rank else None

    def transform(self, model: ModelContext, layer: int, shape: LayerShape) -> KVTransform | None:
        if not self.rank:
            return None
        shapes = {
            "rope": (shape.kv_heads, shape.head.key_width, None),
            "keys": (shape.kv_heads, shape.head.key_width, self.rank),
            "values": (shape.kv_heads, shape.head.value_width, self.rank),
            "balance": (1,),
            "frequencies": (None,),
        }
        return _Conversion(shape, model.rotaries[layer], **model.fitted_tensors(self, layer, shapes))

    @property
    def calibrated_as(self) -> str | None:
        return str(self) if self.rank else None

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Fit to the second moments of each layer's keys, before the rotary embedding, and values together."""
        shapes, rotaries = context.spec.layers, context.rotaries
        foldings = {layer: self._folding(shape, rotaries[layer]) for layer, shape in shapes.items()}
        sums = {layer: Sums() for layer in shapes}
        for sample in context.samples(shapes):
            head, keys = shapes[sample.layer].head, context.unrotate(sample.layer, sample.keys)
            sides = keys[..., : head.key_width], sample.values[..., : head.value_width]
            channels = torch.cat([side.mT.flatten(0, 1) for side in sides])
            sums[sample.layer].add(moments=channels @ channels.T)
        return {
            layer: self._fit(sums[layer]["moments"] / context.tokens, shape, rotaries[layer], *foldings[layer])
            for layer, shape in shapes.items()
        }

    def _folding(self, shape: LayerShape, rotary: Rotary) -> tuple[int, int]:
        """Return how many frequencies count as one, and how many pairs of each such group keep their embedding."""
        pairs, kv_heads = len(rotary.frequencies), shape.kv_heads
        rope = (self.rope or 2 * pairs) if pairs else 0
        fold = self.fold or (2 * pairs // math.gcd(2 * pairs, rope) if pairs else 1)
        if pairs and (pairs % fold or rope * fold % (2 * pairs) or rope > 2 * pairs * kv_heads):
            raise RecipeError(
                f"mla: this model has {pairs} rotary frequencies in each of {kv_heads} KV heads. fold must divide "
                f"them, and rope, at most {2 * pairs * kv_heads}, times fold must be a multiple of {2 * pairs}."
            )
        if (self.rank or 0) > (most := kv_heads * (shape.head.key_width + shape.head.value_width) - rope):
            raise RecipeError(
                f"mla: rank ({self.rank}) exceeds the {most} numbers that a token has beside rope in a layer."
            )
        return fold, rope * fold // (2 * pairs) if pairs else 0

    def _fit(self, moments: Tensor, shape: LayerShape, rotary: Rotary, fold: int, kept: int) -> dict[str, Tensor]:
        count = shape.kv_heads * shape.head.key_width
        key_moments, identity = moments[:count, :count], torch.eye(count).to(moments)
        rope, frequencies = _rope_directions(key_moments, shape.kv_heads, rotary, fold, kept)
        # The other key directions, in the order of their size.
        complement = identity - rope @ rope.T
        nope = principal_axes(complement @ (key_moments + identity) @ complement)[1][:, : count - 2 * len(frequencies)]
        key_norms = (nope.T @ key_moments @ nope).diagonal().clamp(min=0).sqrt()
        balance = (key_norms.mean() / moments.diagonal()[count:].sqrt().mean()).nan_to_num(1, 1).clamp(1e-3, 1e3)
        joint = torch.block_diag(nope / balance, torch.eye(len(moments) - count).to(moments))
        keys, values = principal_axes(joint.T @ moments @ joint)[1][:, : self.rank].tensor_split([nope.shape[1]])
        projections = {"rope": rope, "keys": nope @ keys, "values": values}
        by_head = {name: matrix.unflatten(0, (shape.kv_heads, -1)) for name, matrix in projections.items()}
        return by_head | {"balance": balance.view(1), "frequencies": frequencies}


def _rope_directions(moments: Tensor, kv_heads: int, rotary: Rotary, fold: int, kept: int) -> tuple[Tensor, Tensor]:
    """Return the key directions that keep their rotary embedding, first halves and then second, and its frequencies.

    Rotating both channels of a pair across the heads in the same way commutes with the embedding.
    """
    channels = torch.arange(len(moments), device=moments.device).view(kv_heads, -1)
    halves: tuple[list[Tensor], list[Tensor]] = [], []
    frequencies = []
    for first in range(0, len(rotary.frequencies), fold):
        left, right = (channels[:, half][:, first : first + fold].flatten() for half in rotary.pairs)
        vectors = principal_axes(moments[left][:, left] + moments[right][:, right])[1][:, :kept]
        for half, indices in zip(halves, (left, right), strict=True):
            half.append(moments.new_zeros(len(moments), kept).index_copy(0, indices, vectors))
        frequencies += [first + index * fold // kept for index in range(kept)]
    # A model without a rotary embedding gets one key channel that is always zero.
    directions = halves[0] + halves[1] or [moments.new_zeros(len(moments), 1)]
    return torch.cat(directions, dim=1), torch.tensor(frequencies)


class _Conversion(KVTransform):
    """Stores one head, whose key is the channels that keep a rotary embedding, and whose value is the latent.

    The matrices are [KV heads, head_dim, out], and take keys as they were before the rotary embedding.
    """

    needs_positions = True
    rotary: Rotary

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
        self._model_rotary = rotary
        self.rotary = dataclasses.replace(
            rotary, frequencies=rotary.frequencies[frequencies.long().cpu()], interleaved=False
        )
        self._queries, self._output = torch.cat([rope, keys * balance], dim=-1), values.mT.contiguous()
        self._keys, self._values = torch.cat([rope, keys / balance], dim=-1).flatten(0, 1), values.flatten(0, 1)

    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert positions is not None
        query_positions, rope_dim = positions[..., -queries.shape[2] :], self.shape.head.key_width
        absorbed = times(self._model_rotary.unrotate(queries, query_positions), self._queries)
        projected = self._model_rotary.unrotate(keys, positions).transpose(1, 2).flatten(2) @ self._keys
        latent = projected[..., rope_dim:] + values.float().transpose(1, 2).flatten(2) @ self._values
        return (
            codec.saturate(self.rotary.rotate(absorbed, query_positions), queries.dtype),
            codec.saturate(self.rotary.rotate(projected[:, None, :, :rope_dim], positions), keys.dtype),
            codec.saturate(latent.unsqueeze(1), values.dtype),
        )

    def outward(self, output: Tensor) -> Tensor:
        return output_times(output, self._output)
