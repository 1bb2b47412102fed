"""The feature maps of `linear`, the cache that holds its state, and attention over that state."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.kernels.backend import SparseAttend
from kvfold.methods.attention.base import AttentionStep, blend
from kvfold.methods.attention.linear import Linear
from kvfold.methods.attention.linear.forms import LogLinear, Plain, Retention
from kvfold.methods.context import KVCacheGroup
from kvfold.methods.group_caches import BandGroupCache
from kvfold.methods.head_state import HeadState
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import NewKV
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool

_LEVELS = 12
_MOST_SALIENCE = 8.0


@dataclass(frozen=True)
class Maps:
    """Hedgehog's feature maps, of queries and keys without their rotary embedding, so that they hold at any length.

    The first axis is the KV head, and the last row of a map is its bias. The fields' names are in calibration files.
    """

    queries: Tensor
    """[KV heads, group, head_dim + 1, features / 2 + 1 + levels]: the features, the gate and the levels' weights."""
    keys: Tensor
    """[KV heads, head_dim + 1, features / 2 + 1]: the features, and how much the token counts."""
    powers: Tensor
    """[KV heads, group, 2]: of the band's weight and of the count of tokens, which divide the state's weight."""
    decay: Tensor
    """[KV heads]: log(-log(factor))."""

    @staticmethod
    def shapes(method: Linear, shape: LayerShape) -> dict[str, tuple[int, ...]]:
        kv_heads, inputs, outputs = shape.kv_heads, shape.query_head_dim + 1, method.features // 2 + 1
        return {
            "queries": (kv_heads, shape.group, inputs, outputs + _LEVELS * (method.kind == "log")),
            "keys": (kv_heads, inputs, outputs),
            "powers": (kv_heads, shape.group, 2),
            "decay": (kv_heads,),
        }

    def of_heads(self, heads: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[heads] for field in fields(self)))

    def form(self, kind: str) -> Plain:
        return Retention(-self.decay.exp()) if kind == "retention" else LogLinear() if kind == "log" else Plain()

    def of_queries(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, the gates and the levels' weights of [KV heads, group, tokens, head_dim]."""
        half, mapped = self.keys.shape[-1] - 1, _affine(queries, self.queries)
        return _features(mapped[..., :half]), mapped[..., half], functional.softplus(mapped[..., half + 1 :])

    def of_tokens(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys' weighted features, and the values with a 1 after each."""
        mapped = _affine(keys, self.keys)
        salience = (_MOST_SALIENCE * torch.tanh(mapped[..., -1:] / _MOST_SALIENCE)).exp()
        return _features(mapped[..., :-1]) * salience, functional.pad(values.float(), (0, 1), value=1.0)

    def merge(
        self, output: Tensor, log_sum_exp: Tensor, sums: Tensor, gates: Tensor, log_counts: Tensor | float
    ) -> Tensor:
        """Return the band's output merged with what the queries read from the state."""
        return blend(output, sums, gates - self.powers[..., :1] * log_sum_exp - self.powers[..., 1:] * log_counts)


def _affine(vectors: Tensor, weights: Tensor) -> Tensor:
    return vectors @ weights[..., :-1, :] + weights[..., -1:, :]


def _features(mapped: Tensor) -> Tensor:
    return torch.stack([mapped, -mapped], dim=-2).softmax(-1).flatten(-2).clamp(min=1e-12)


class LinearState(HeadState):
    def __init__(self, heads: int, features: int, value_dim: int, device: torch.device) -> None:
        self.sums = torch.zeros(heads, 1, features, value_dim + 1, dtype=torch.float32, device=device)
        self.counts = np.zeros(heads, np.int64)
        """How many tokens are in the state."""
        self.stale = np.zeros(heads, np.int64)
        """How many tokens after the opening are in the state, and still in pages too."""

    def grow(self, slots: int) -> None:
        if slots > self.sums.shape[1]:
            self.sums = functional.pad(self.sums, (0, 0, 0, 0, 0, slots - self.sums.shape[1]))

    def grow_to_match(self, other: Self) -> None:
        self.grow(other.sums.shape[1])


class LinearGroupCache(BandGroupCache):
    """Adds each token that leaves the band to its head's state."""

    can_hide = False

    @torch.inference_mode(False)
    def __init__(self, pool: Pool, group: KVCacheGroup, rows: int, method: Linear, maps: Maps, rotary: Rotary) -> None:
        """`maps` has the heads of all the group's layers."""
        super().__init__(pool, group, rows, method.band)
        self.kind, self.maps, self.rotary = method.kind, maps, rotary
        self.state = LinearState(len(self.evicted), method.features, group.layouts[1].body.width, group.shape.device)

    def first_keys(self, offsets: Indices) -> Indices:
        return np.maximum(super().first_keys(offsets), self.opening + self.state.stale[:, None])

    def _maps_of(self, heads: Indices) -> Maps:
        """Return the maps of consecutive heads of one row."""
        first = int(heads[0]) % len(self.maps.keys)
        return self.maps if len(heads) == len(self.maps.keys) else self.maps.of_heads(slice(first, first + len(heads)))

    def leaving(self, heads: Indices, keys: Tensor, values: Tensor, end: int) -> tuple[Tensor, Tensor]:
        """Return `Maps.of_tokens` for one row's tokens from the state's end to index `end`, given the new tokens."""
        held, begin = int(self.stored[heads[0]]), self.opening + int(self.state.stale[heads[0]])
        old, new = np.arange(begin, min(end, held)), slice(max(begin - held, 0), max(end - held, 0))
        keys, values = keys[:, new].float(), values[:, new].float()
        if len(old):
            cells, size = (np.repeat(heads, len(old)), np.tile(old, len(heads))), (len(heads), len(old), -1)
            keys = torch.cat([self.keys.read(*cells).view(size), keys], dim=1)
            values = torch.cat([self.values.read(*cells).view(size), values], dim=1)
        indices = np.arange(begin, begin + keys.shape[1])
        positions = torch.from_numpy(self.positions(np.full_like(indices, heads[0]), indices))
        return self._maps_of(heads).of_tokens(self.rotary.unrotate(keys, positions), values)

    @torch.inference_mode(False)
    def absorb(self, new: NewKV, queries: Queries | None, budget: TokenBudget) -> None:
        state, rows = self.state, new.heads // (self.layers * self.kv_heads)
        for of_row in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows)) + 1):
            row = new.select(of_row)
            head, count, heads = row.heads[0], int(row.counts[0]), slice(int(row.heads[0]), int(row.heads[-1]) + 1)
            end = int(self.stored[head]) + count - self.reach
            if (added := end - self.opening - int(state.stale[head])) > 0 and count:
                keys, values = (side.view(len(of_row), count, -1) for side in (row.keys, row.values))
                tokens = self.leaving(row.heads, keys, values, end)
                form = self._maps_of(row.heads).form(self.kind)
                sums = (form.step if added == 1 else form.add)(state.sums[heads], int(state.counts[head]), *tokens)
                state.grow(sums.shape[1])
                state.sums[heads] = sums
                state.counts[heads] += added
                state.stale[heads] += added
        super().absorb(new, queries, budget)

    def keep(self, heads: Indices, counts: Indices, indices: Indices, new: NewKV | None = None) -> None:
        owners = np.repeat(np.arange(len(heads)), counts)
        is_stale = (indices >= self.opening) & (indices < self.opening + self.state.stale[heads][owners])
        super().keep(heads, counts, indices, new)
        self.state.stale[heads] = np.bincount(owners[is_stale], minlength=len(heads))

    def can_rewind(self, counts: Indices) -> bool:
        return super().can_rewind(counts) and not (counts * self.state.counts).any()

    def most_bytes(self, tokens: int, longest: int) -> int:
        sums = self.state.sums
        slots = self.maps.form(self.kind).slots(longest + int(self.evicted.max()))
        return super().most_bytes(tokens, longest) + max(slots - sums.shape[1], 0) * sums.nbytes // sums.shape[1]

    def make_room_for(self, sizes: Callable[[str], int], heads: Indices) -> bool:
        slots = sizes("state.sums") // self.state.sums[0, 0].nbytes
        self.state.grow(slots)
        return slots > 0

    def are_records_sound(self, heads: Indices) -> bool:
        counts, stale = self.state.counts[heads], self.state.stale[heads]
        is_within = (stale >= 0) & (stale <= np.maximum(self.stored[heads] - self.opening, 0)) & (counts >= stale)
        return bool(is_within.all()) and self.maps.form(self.kind).slots(int(counts.max())) <= self.state.sums.shape[1]


class ConvertedLayers:
    """The maps and the rotary embeddings of one model's converted layers."""

    def __init__(self, method: Linear, maps: dict[int, Maps], rotaries: dict[int, Rotary]) -> None:
        self._method, self._maps, self._rotaries = method, maps, rotaries
        self._group_maps: dict[int, Maps] = {}  # by each group's first layer

    def make_group_cache(self, pool: Pool, group: KVCacheGroup, rows: int) -> LinearGroupCache:
        first = group.layers[0]
        if first not in self._group_maps:
            with torch.inference_mode(False):
                by_layer = (vars(self._maps[layer]).values() for layer in group.layers)
                self._group_maps[first] = Maps(*map(torch.cat, zip(*by_layer, strict=True)))
        return LinearGroupCache(pool, group, rows, self._method, self._group_maps[first], self._rotaries[first])

    def with_state(self, attend_to_band: SparseAttend, step: AttentionStep[Any]) -> SparseAttend:
        """Return an `attend` that merges the band's output with the state's."""
        group_cache = cast(LinearGroupCache, step.group_cache)
        first_keys, sequences = step.by_head(group_cache.first_keys(step.offsets))[:, 0, 0], []
        for sequence, row, span in step.spans():
            head, tokens = int(group_cache.head_ids(0)[sequence, 0]), span.stop - span.start
            in_state, position = int(group_cache.state.counts[head]), group_cache.seen[head]
            # For each query, how many tokens have left its band.
            seen = in_state + first_keys[sequence, :tokens] - group_cache.opening - group_cache.state.stale[head]
            if seen[-1]:
                positions = torch.arange(position, position + tokens)
                unrotate = group_cache.rotary.turning(-positions, group_cache.keys.pool.device)
                sequences.append((sequence, row, span, in_state, seen, unrotate))

        def attend_with_state(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            output, log_sum_exp = attend_to_band(layer, queries, keys, values, **options)
            maps = self._maps[step.layers[layer]]
            form, by_kv_head = maps.form(self._method.kind), (group_cache.kv_heads, -1)
            for sequence, row, span, in_state, seen, unrotate in sequences:
                heads = group_cache.head_ids(layer)[sequence]
                state = group_cache.state.sums[heads[0] : heads[-1] + 1]
                with torch.autocast(queries.device.type, enabled=False):
                    features, gates, levels = maps.of_queries(unrotate(queries[row, :, span]).unflatten(0, by_kv_head))
                    log_counts: Tensor | float = math.log(seen[-1])
                    if seen[-1] == in_state:
                        sums = form.read(state, features, levels)
                    else:
                        end = first_keys[sequence, len(seen) - 1]
                        leaving = group_cache.leaving(heads, keys[row, :, span], values[row, :, span], end)
                        counts = on_device(seen, queries.device)
                        sums = form.chunked(state, in_state, features, levels, counts, *leaving)
                        log_counts = counts.clamp(min=1).log()
                    band_output, band_weight = (
                        tensor[row, span].transpose(0, 1).unflatten(0, by_kv_head) for tensor in (output, log_sum_exp)
                    )
                    band_output.copy_(maps.merge(band_output, band_weight, sums, gates, log_counts))
            return output, log_sum_exp

        return attend_with_state
