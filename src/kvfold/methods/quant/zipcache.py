"""ZipCache: the tokens that probe queries attend to least get few bits. Nothing is evicted.

Attention does not depend on the order of its keys. So a block is ranked as a whole and then dealt out, the same number
of each set to every page, and pages have one size with no record of the split.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Paper
from kvfold.methods.lazy import programs, torch
from kvfold.methods.quant.coded import Codec, CodedFormat, as_stored, min_max

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.models.probe import LayerShape
    from kvfold.paging.coded import Ranking
    from kvfold.paging.metadata import Queries
    from kvfold.paging.programs import Book, Instruction

_PAGE_TOKENS = 80
_STEP_TOKENS = 16  # what a kernel decodes at once
_PROBES_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class ZipCache(CodedFormat):
    name = "zipcache"
    papers = (
        Paper(
            "ZipCache",
            "2405.14256",
            "He et al.",
            "ZipCache: Accurate and Efficient KV Cache Quantization with Salient Token Identification",
        ),
    )
    page_tokens = _PAGE_TOKENS
    needs_queries = True
    depends_on_passes = True

    high_bits: int = 4
    low_bits: int = 2
    low: float = 0.4
    """The share of the tokens that get `low_bits`."""
    probes: float = 0.1
    """The share of a pass's queries that judge the tokens."""

    def check(self) -> None:
        self.require("high_bits", 1 <= self.high_bits <= 8, "from 1 to 8")
        self.require("low_bits", 1 <= self.low_bits <= self.high_bits, "from 1 to high_bits")
        is_whole = 0 <= self.low <= 1 and abs(self.low * _PAGE_TOKENS - self.low_tokens) < 1e-6
        self.require("low", is_whole, "0, 0.2, 0.4, 0.6, 0.8 or 1")
        self.require("probes", 0 < self.probes <= 1, "above 0 and at most 1")

    @property
    def low_tokens(self) -> int:
        """In each page."""
        return round(self.low * _PAGE_TOKENS / _STEP_TOKENS) * _STEP_TOKENS

    def codec(self, head_dim: int, *, are_keys: bool) -> Codec:
        return ZipCodec(self, head_dim, are_keys=are_keys)

    def ranking(self, shape: LayerShape) -> Ranking:
        return functools.partial(self._order, shape.softcap)

    def _order(self, softcap: float, keys: Tensor, queries: Queries, first: int) -> Tensor:
        """Order a block whose keys begin at position `first`: in each page, salient tokens and then the others."""
        positions = torch.from_numpy(queries.positions[0])
        real = (positions >= 0).nonzero()[:, 0]
        probes = real[choose_probes(len(real), self.probes)]
        ends = (positions[probes] + 1 - first).to(keys.device)
        scores = _saliency(keys, queries.vectors[0, probes], queries.log_sum_exp[0, probes], ends, softcap)
        pages, ranked = len(scores) // _PAGE_TOKENS, scores.argsort(descending=True, stable=True)
        sets = ranked.split([pages * (_PAGE_TOKENS - self.low_tokens), pages * self.low_tokens])
        return torch.cat([tokens.sort().values.view(pages, len(tokens) // pages) for tokens in sets], dim=1).flatten()

    def token_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> float:
        low_words, high_words = (math.ceil(head_dim * bits / 32) for bits in (self.low_bits, self.high_bits))
        return 4 * kv_heads * (self.low * low_words + (1 - self.low) * high_words + (not are_keys))

    def header_bytes(self, kv_heads: int, head_dim: int, *, are_keys: bool) -> int:
        return kv_heads * head_dim * (4 if are_keys else 2) * (1 + (0 < self.low < 1))


def choose_probes(count: int, share: float) -> Tensor:
    """Return the last of a pass's tokens, and as many drawn from the others, with replacement."""
    half = max(int(count * share / 2), 1)
    if share >= 1 or half >= count:
        return torch.arange(count)
    drawn = torch.randint(count - half, (half,), generator=torch.Generator().manual_seed(count))
    return torch.cat([drawn, torch.arange(count - half, count)])


def _saliency(keys: Tensor, probes: Tensor, log_sum_exp: Tensor, ends: Tensor, softcap: float) -> Tensor:
    """Return each key's mean attention from the probes that see it, summed over the query heads.

    `keys` are [n, head_dim] and `probes` [probes, query heads, head_dim]. A probe sees the keys before its end.
    """
    total, indices = keys.new_zeros(len(keys)), torch.arange(len(keys), device=keys.device)
    chunks = (tensor.split(_PROBES_AT_ONCE) for tensor in (probes, log_sum_exp, ends))
    for queries, normalisers, query_ends in zip(*chunks, strict=True):
        scores = queries @ keys.T
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        weights = (scores - normalisers.unsqueeze(-1)).clamp_(max=0).exp_().sum(1)
        total += (weights * (indices < query_ends.unsqueeze(1))).sum(0)
    return total / (len(ends) - torch.searchsorted(ends.sort().values, indices, right=True)).clamp(min=1)


class ZipCodec(Codec):
    """Keys have a range for each channel of a block. Values have a scale for each channel, and a range by token."""

    tokens = _PAGE_TOKENS

    def __init__(self, method: ZipCache, head_dim: int, *, are_keys: bool) -> None:
        super().__init__(head_dim)
        high = _PAGE_TOKENS - method.low_tokens
        sets = ("high", 0, high, method.high_bits), ("low", high, method.low_tokens, method.low_bits)
        self._sets = [(name, first, count, bits) for name, first, count, bits in sets if count]
        self._are_keys, self._ranges = are_keys, self.header if are_keys else self.page
        for name, _, count, bits in self._sets:
            self.add_codes(head_dim * bits, name, count)
            for field in ("scale", "zero"):
                self._ranges.add(f"{name}_{field}", head_dim if are_keys else count)
            if not are_keys:
                self.header.add(f"{name}_channels", head_dim)

    def encode(self, block: Tensor) -> dict[str, Tensor]:
        fields = {}
        for name, first, count, bits in self._sets:
            numbers = block[:, 0, :, first : first + count]
            if not self._are_keys:
                fields[f"{name}_channels"] = channels = as_stored(numbers.abs().amax((0, 2), keepdim=True).sqrt())
                numbers = numbers / torch.where(channels > 0, channels, math.inf)
            codes, scale, zero = min_max(numbers, bits, (0, 2) if self._are_keys else (1,))
            fields |= {name: self.pack(codes, bits), f"{name}_scale": scale, f"{name}_zero": zero}
        return fields

    def steps(self, part: int, book: Book) -> list[Instruction]:
        steps = []
        for name, first, count, bits in self._sets:
            span = {"token": first, "tokens": count}
            ranges = {field: self._ranges[f"{name}_{field}"] for field in ("scale", "zero")}
            by_channel = ranges if self._are_keys else {}
            steps.append(self.step(programs.Op.codes, number=bits, source=self.page[name], **span, **by_channel))
            if not self._are_keys:
                steps.append(self.scale_tokens(**span, **ranges))
                steps.append(self.step(programs.Op.scale_rows, scale=self.header[f"{name}_channels"], **span))
        return steps
