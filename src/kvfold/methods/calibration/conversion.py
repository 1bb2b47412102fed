"""TransMLA's conversion of a layer to latent attention (arXiv 2502.07864), without its fine-tuning."""

import math

import torch
from torch import Tensor

from kvfold.methods.calibration.fitters import Fitter, principal
from kvfold.methods.calibration.passes import Kind, Sample
from kvfold.methods.quant import MLA
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.utils.errors import RecipeError


def folding(part: MLA, shape: LayerShape, rotary: Rotary) -> tuple[int, int]:
    """How many frequencies count as one, and how many pairs of each such group keep their rotary embedding."""
    pairs, heads = len(rotary.frequencies), shape.kv_heads
    rope = (part.rope or 2 * pairs) if pairs else 0
    fold = part.fold or (2 * pairs // math.gcd(2 * pairs, rope) if pairs else 1)
    if pairs and (pairs % fold or rope * fold % (2 * pairs) or rope > 2 * pairs * heads):
        raise RecipeError(
            f"mla: this model has {pairs} rotary frequencies in each of {heads} KV heads. fold must divide them, and "
            f"rope, at most {2 * pairs * heads}, times fold must be a multiple of {2 * pairs}."
        )
    if (part.rank or 0) > (most := heads * (shape.head.key_width + shape.head.value_width) - rope):
        raise RecipeError(
            f"mla: rank ({part.rank}) exceeds the {most} numbers that a token has beside rope in a layer."
        )
    return fold, rope * fold // (2 * pairs) if pairs else 0


class MLAFitter(Fitter):
    """All follows from the second moments of a layer's keys, before the rotary embedding, and values together."""

    part: MLA

    def __init__(self, part: MLA, shape: LayerShape, rotary: Rotary, tokens: int) -> None:
        super().__init__(part, shape, rotary, tokens)
        self._fold, self._kept = folding(part, shape, rotary)

    def observe(self, kind: Kind, sample: Sample) -> None:
        head = self.shape.head
        sides = self.unrotated(sample.keys)[..., : head.key_width], sample.values[..., : head.value_width]
        rows = torch.cat([own.mT.flatten(0, 1) for own in sides])
        self.add(moments=rows @ rows.T)

    def _with_rope(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        """The key directions that keep their rotary embedding, first halves and then second ones, and its frequencies.

        Turning both channels of a pair across the heads in the same way commutes with the embedding.
        """
        channels = torch.arange(len(moments), device=moments.device).view(self.shape.kv_heads, -1)
        halves: tuple[list[Tensor], list[Tensor]] = [], []
        frequencies = []
        for first in range(0, len(self.rotary.frequencies), self._fold):
            places = [channels[:, own][:, first : first + self._fold].flatten() for own in self.rotary.pairs]
            vectors = principal(moments[places[0]][:, places[0]] + moments[places[1]][:, places[1]])[1][:, : self._kept]
            for half, own in zip(halves, places, strict=True):
                half.append(moments.new_zeros(len(moments), self._kept).index_copy(0, own, vectors))
            frequencies += [first + index * self._fold // self._kept for index in range(self._kept)]
        # A model without a rotary embedding gets one key channel that is always zero.
        return torch.cat(halves[0] + halves[1] or [moments.new_zeros(len(moments), 1)], dim=1), torch.tensor(
            frequencies
        )

    def finish(self) -> dict[str, Tensor]:
        moments, heads = self.sums["moments"] / self.tokens, self.shape.kv_heads
        count = heads * self.shape.head.key_width
        rope, frequencies = self._with_rope(moments[:count, :count])
        # The other key directions, in the order of their size.
        beside = torch.eye(count).to(moments) - rope @ rope.T
        rest = principal(beside @ (moments[:count, :count] + torch.eye(count).to(moments)) @ beside)[1][
            :, : count - 2 * len(frequencies)
        ]
        norms = (
            (rest.T @ moments[:count, :count] @ rest).diagonal().clamp(min=0).sqrt(),
            moments.diagonal()[count:].sqrt(),
        )
        balance = (norms[0].mean() / norms[1].mean()).nan_to_num(1, 1).clamp(1e-3, 1e3)
        both = torch.block_diag(rest / balance, torch.eye(len(moments) - count).to(moments))
        keys, values = principal(both.T @ moments @ both)[1][:, : self.part.rank].tensor_split([rest.shape[1]])
        by_head = {
            name: own.unflatten(0, (heads, -1))
            for name, own in (("rope", rope), ("keys", rest @ keys), ("values", values))
        }
        return by_head | {"balance": balance.view(1), "frequencies": frequencies}
