"""ZipCache's pages: salient tokens in many bits, and the others in few.

Attention does not depend on the order of its keys. So a block is ranked as a whole and then dealt out, the same number
of each set to every page, and pages have one size with no record of the split.
"""

import math

import torch
from torch import Tensor

from kvfold.methods.quant import ZipCache
from kvfold.methods.quant.coders.base import Coder, EncodedPages, min_max, stored
from kvfold.methods.quant.zipcache import BLOCK_TOKENS
from kvfold.paging.metadata import Queries
from kvfold.paging.programs import Book, Instruction, Op, pack_codes

_PROBES_AT_ONCE = 256


def choose_probes(count: int, share: float) -> Tensor:
    """Of a pass's tokens, the last ones and as many drawn from the others, with replacement."""
    each = max(int(count * share / 2), 1)
    if share >= 1 or each >= count:
        return torch.arange(count)
    drawn = torch.randint(count - each, (each,), generator=torch.Generator().manual_seed(count))
    return torch.cat([drawn, torch.arange(count - each, count)])


def saliency(keys: Tensor, queries: Tensor, log_sum_exp: Tensor, ends: Tensor, softcap: float) -> Tensor:
    """For keys [n, width], the mean attention from the probes [probes, group, width] that see each, which are those
    whose `ends` lie past it. It is summed over the group.
    """
    total, places = keys.new_zeros(len(keys)), torch.arange(len(keys), device=keys.device)
    for own, totals, own_ends in zip(*(t.split(_PROBES_AT_ONCE) for t in (queries, log_sum_exp, ends)), strict=True):
        scores = own @ keys.T
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        total += ((scores - totals.unsqueeze(-1)).clamp_(max=0).exp_().sum(1) * (places < own_ends.unsqueeze(1))).sum(0)
    return total / (len(ends) - torch.searchsorted(ends.sort().values, places, right=True)).clamp(min=1)


def dealt(scores: Tensor, part: ZipCache) -> Tensor:
    """The order of a block's tokens in its pages: in each, salient ones and then the others."""
    pages, ranked = len(scores) // BLOCK_TOKENS, scores.argsort(descending=True, stable=True)
    sets = ranked.split([pages * (BLOCK_TOKENS - part.low_tokens), pages * part.low_tokens])
    return torch.cat([own.sort().values.view(pages, len(own) // pages) for own in sets], dim=1).flatten()


def order(part: ZipCache, softcap: float, keys: Tensor, queries: Queries, first: int) -> Tensor:
    """For a block whose keys begin at position `first`, from one head's queries in the pass that completes it."""
    real = torch.from_numpy(queries.positions[0] >= 0).nonzero()[:, 0]
    probes = real[choose_probes(len(real), part.probes)]
    ends = (torch.from_numpy(queries.positions[0])[probes] + 1 - first).to(keys.device)
    return dealt(saliency(keys, queries.vectors[0, probes], queries.log_sum_exp[0, probes], ends, softcap), part)


class ZipCoder(Coder):
    tokens = BLOCK_TOKENS

    def __init__(self, part: ZipCache, width: int, *, are_keys: bool) -> None:
        super().__init__(1, width)
        high = BLOCK_TOKENS - part.low_tokens
        sets = ("high", 0, high, part.high_bits), ("low", high, part.low_tokens, part.low_bits)
        self._sets, self._are_keys = [own for own in sets if own[2]], are_keys
        for name, _, count, bits in self._sets:
            self.add_codes(width * bits, name, count)
            for field in ("scale", "zero"):
                (self.header if are_keys else self.page).add(f"{name}_{field}", width if are_keys else count)
            if not are_keys:
                self.header.add(f"{name}_channels", width)

    def encode(self, block: Tensor) -> EncodedPages:
        fields = {}
        for name, first, count, bits in self._sets:
            own = block[:, 0, :, first : first + count]
            if not self._are_keys:
                fields[f"{name}_channels"] = channels = stored(own.abs().amax((0, 2), keepdim=True).sqrt())
                own = own / torch.where(channels > 0, channels, math.inf)
            codes, scale, zero = min_max(own, bits, (0, 2) if self._are_keys else (1,))
            fields |= {name: pack_codes(codes, bits), f"{name}_scale": scale, f"{name}_zero": zero}
        return EncodedPages(self.page.fill(**fields), self.header.fill(**fields))

    def steps(self, part: int, book: Book) -> list[Instruction]:
        steps = []
        for name, first, count, bits in self._sets:
            own = {"token": first, "tokens": count}
            ranges = {key: (self.header if self._are_keys else self.page)[f"{name}_{key}"] for key in ("scale", "zero")}
            steps.append(
                self.step(Op.codes, number=bits, source=self.page[name], **own, **ranges if self._are_keys else {})
            )
            if not self._are_keys:
                steps.append(self.step(Op.scale_tokens, **own, **ranges))
                steps.append(self.step(Op.scale_rows, scale=self.header[f"{name}_channels"], **own))
        return steps
