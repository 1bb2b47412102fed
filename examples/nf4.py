"""A format of your own. Importing this file makes `nf4` a recipe.

KVFOLD_PLUGINS=examples/nf4.py kvfold eval MODEL --recipe nf4 --recipe q4

It stores QLoRA's 4-bit NormalFloat, whose levels are quantiles of a Gaussian, where those of `q4` are evenly spaced.
"""

from dataclasses import dataclass

import torch

from kvfold.formats import Codec, CodedFormat

NEGATIVE = [-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]
POSITIVE = [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0]
LEVELS = torch.tensor([*NEGATIVE, 0.0, *POSITIVE])


@dataclass(frozen=True, kw_only=True)
class NF4(CodedFormat):
    name = "nf4"

    sinks: int = 4
    recent: int = 32

    def codec(self, head_dim, *, are_keys):
        return NF4Codec(head_dim, by_channel=are_keys)  # keys have outlier channels, and values do not


class NF4Codec(Codec):
    """Each channel of a page, or each token, is centred and then scaled to lie between -1 and 1."""

    def __init__(self, head_dim, by_channel):
        super().__init__(head_dim)
        self.by_channel = by_channel
        self.add_codes(4 * head_dim)
        for field in ("scale", "zero"):
            self.page.add(field, head_dim if by_channel else self.tokens)

    def encode(self, block):
        axis = -1 if self.by_channel else -2
        # A page holds these two in float16, so the codes are made against the rounded numbers.
        zero = block.mean(axis, keepdim=True).half().float()
        scale = (block - zero).abs().amax(axis, keepdim=True).half().float()
        edges = (LEVELS[1:] + LEVELS[:-1]).to(block.device) / 2
        codes = torch.bucketize((block - zero) / scale.clamp(min=1e-12), edges)
        return {"codes": self.pack(codes, 4), "scale": scale, "zero": zero}

    def steps(self, part, book):
        table, ranges = book.levels(LEVELS), {"scale": self.page["scale"], "zero": self.page["zero"]}
        if self.by_channel:
            return [self.unpack(part, 4, table=table, **ranges)]
        return [self.unpack(part, 4, table=table), self.scale_tokens(**ranges)]
