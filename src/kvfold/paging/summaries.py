"""Summaries of pages of keys, from which a query can tell which tokens are worth reading.

A *sketch* is float16 `steps[width]` and `bases[width]`, then 32-bit `words[width * bits / 32][tokens]`. A key is about
`base + code * step`. Bits `bits * k` on of byte j of word w are the code of channel `w * 32 / bits + 4 * k + j`.

*Boxes* are float16 `least[width]` and `most[width]` for each few keys.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kvfold.paging.addresses import Mirror
from kvfold.paging.codec import saturate
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import SKETCH_BLOCK, PageFormat, Selection
from kvfold.paging.pool import Pool


def summarise(keys: Tensor, rule: Selection) -> Tensor:
    """Return an int32 row for each page of float32 keys [pages, tokens, head_dim]."""
    fields = _boxes(keys, rule.entry_tokens) if rule.summary == "boxes" else _sketch(keys, rule.bits)
    return torch.cat([field.flatten(1).view(torch.uint8) for field in fields], dim=1).view(torch.int32)


def _sketch(keys: Tensor, bits: int) -> list[Tensor]:
    keys = pad(saturate(keys, torch.float16).float(), (0, -keys.shape[-1] % SKETCH_BLOCK))
    low, high = keys.amin(1, keepdim=True), keys.amax(1, keepdim=True)
    steps = (high - low) / 2**bits
    codes = keys.sub_(low).div_(torch.where(steps > 0, steps, 1.0)).clamp_(0, 2**bits - 1).to(torch.uint8)
    planes = codes.unflatten(2, (-1, 8 // bits, 4)).unbind(3)
    words = planes[0].clone()
    for index, plane in enumerate(planes[1:], 1):
        words.add_(plane, alpha=2 ** (bits * index))
    return [steps.half(), (low + steps / 2).half(), words.transpose(1, 2)]


def _boxes(keys: Tensor, tokens: int) -> list[Tensor]:
    groups = keys.unflatten(1, (-1, tokens))
    corners = []
    for exact, outwards in ((groups.amin(2), -math.inf), (groups.amax(2), math.inf)):
        # Rounded outwards, or the bound could fall below a real score.
        rounded = saturate(exact, torch.float16)
        is_inside = rounded > exact if outwards < 0 else rounded < exact
        further = rounded.nextafter(rounded.new_full((), outwards))
        corners.append(torch.where(is_inside & further.isfinite(), further, rounded))
    return [torch.stack(corners, dim=2)]


@dataclass(frozen=True)
class Summaries:
    """The summaries of many heads, as kernels take them. It is valid until the heads change."""

    pool: Pool
    rule: Selection
    keys: PageFormat
    table: Indices
    """int32 [heads, columns]"""
    covered: Indices
    """int32 [heads, 3]: the first summarised token, which is negative if it has left the sliding window; how many pages
    may be chosen from; and how many tokens have left the window.
    """
    scratch_bytes: int
    """The room for one sequence's scores in one layer."""
    kept_tokens: Indices
    """int32 [heads, slots]: the tokens fetched last, or -1. The native kernel updates this and `kept_records`."""
    kept_records: NDArray[np.uint8]
    mirror: Mirror

    def candidates(self, head: int, first_visible: int) -> range:
        """Return the tokens to choose among, or an empty range if all of them would be chosen."""
        origin, pages, _ = self.covered[head].tolist()
        tokens = range(max(origin, first_visible), origin + pages * self.keys.tokens)
        return tokens if len(tokens) > self.rule.top * self.rule.entry_tokens else range(0)

    def scores(self, head: int, queries: Tensor) -> Tensor:
        """Return [queries, entries]: approximate scores from a sketch, or upper bounds on the scores from boxes."""
        rows = self.pool.contents(self.table[head, : self.covered[head, 1]])
        if self.rule.summary == "boxes":
            least, most = rows.view(torch.float16).float().view(-1, 2, self.keys.width).unbind(1)
            return queries.clamp(min=0) @ most.T + queries.clamp(max=0) @ least.T
        bits, width = self.rule.bits, self.keys.width + -self.keys.width % SKETCH_BLOCK
        steps, bases = rows[:, : 4 * width].view(torch.float16).float().unsqueeze(1).split(width, dim=2)
        words = rows[:, 4 * width :].unflatten(1, (-1, self.keys.tokens, 1, 4)).transpose(1, 2)
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=rows.device).unsqueeze(1)
        keys = torch.addcmul(bases, (words >> shifts & 2**bits - 1).flatten(2), steps)
        return queries @ keys.flatten(0, 1)[:, : self.keys.width].T
