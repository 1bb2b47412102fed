"""`linear`: a band of softmax, and a state for the tokens that have left it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.kernels.backend import SparseAttend
from kvfold.methods.attention import Linear
from kvfold.methods.attention.readers.band import BandGroupCache, BandReader
from kvfold.methods.attention.readers.base import Step, blend
from kvfold.methods.attention.readers.forms import LogLinear, Plain, Retention
from kvfold.methods.eviction.trackers import HeadState
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices, on_device
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool

if TYPE_CHECKING:
    from kvfold.cache.groups import KVCacheGroup

LEVELS = 12
_MOST_SALIENCE = 8.0


@dataclass(frozen=True)
class Maps:
    """Hedgehog's feature maps (arXiv 2402.04347), of queries and keys without their rotary embedding, so that they
    hold at any length. The first axis is the KV head, and the last row of a map its bias.
    """

    queries: Tensor
    """[KV heads, group, width + 1, features / 2 + 1 + levels]: then the gate, and the weights of the levels."""
    keys: Tensor
    """[KV heads, width + 1, features / 2 + 1]: last, how much the token counts."""
    powers: Tensor
    """[KV heads, group, 2]: of the band's weight and of the count of tokens, which divide the state's weight."""
    decay: Tensor
    """[KV heads]: log(-log(factor))."""

    @staticmethod
    def shapes(part: Linear, shape: LayerShape) -> dict[str, tuple[int, ...]]:
        heads, inputs, outputs = shape.kv_heads, shape.query_width + 1, part.features // 2 + 1
        return {
            "queries": (heads, shape.group, inputs, outputs + LEVELS * (part.kind == "log")),
            "keys": (heads, inputs, outputs),
            "powers": (heads, shape.group, 2),
            "decay": (heads,),
        }

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(change(getattr(self, own.name)) for own in fields(self)))

    def form(self, kind: str) -> Plain:
        return Retention(-self.decay.exp()) if kind == "retention" else LogLinear() if kind == "log" else Plain()

    def of_queries(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [KV heads, group, tokens, width]: the features, the gates and the levels."""
        half, mapped = self.keys.shape[-1] - 1, _affine(queries, self.queries)
        return _features(mapped[..., :half]), mapped[..., half], functional.softplus(mapped[..., half + 1 :])

    def of_tokens(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        mapped = _affine(keys, self.keys)
        salience = (_MOST_SALIENCE * torch.tanh(mapped[..., -1:] / _MOST_SALIENCE)).exp()
        return _features(mapped[..., :-1]) * salience, functional.pad(values.float(), (0, 1), value=1.0)

    def merge(
        self, output: Tensor, log_sum_exp: Tensor, sums: Tensor, gates: Tensor, log_counts: Tensor | float
    ) -> Tensor:
        return blend(output, sums, gates - self.powers[..., :1] * log_sum_exp - self.powers[..., 1:] * log_counts)


def _affine(vectors: Tensor, weights: Tensor) -> Tensor:
    return vectors @ weights[..., :-1, :] + weights[..., -1:, :]


def _features(mapped: Tensor) -> Tensor:
    return torch.stack([mapped, -mapped], dim=-2).softmax(-1).flatten(-2).clamp(min=1e-12)


class State(HeadState):
    def __init__(self, heads: int, features: int, width: int, device: torch.device) -> None:
        self.sums = torch.zeros(heads, 1, features, width + 1, dtype=torch.float32, device=device)
        self.counts = np.zeros(heads, np.int64)
        self.stale = np.zeros(heads, np.int64)
        """How many tokens after the opening are in the state, and still stored."""

    def widen(self, slots: int) -> None:
        if slots > self.sums.shape[1]:
            self.sums = functional.pad(self.sums, (0, 0, 0, 0, 0, slots - self.sums.shape[1]))

    def make_like(self, other: Self) -> None:
        self.widen(other.sums.shape[1])


class LinearGroupCache(BandGroupCache):
    @torch.inference_mode(False)
    def __init__(self, pool: Pool, group: "KVCacheGroup", rows: int, reader: "LinearReader") -> None:
        super().__init__(pool, group, rows, reader.band)
        self.kind, self.rotary, self.maps = reader.part.kind, reader.rotaries[group.layers[0]], reader.joined(group)
        self.state = State(len(self.evicted), reader.part.features, group.layouts[1].body.width, group.shape.device)

    def first_keys(self, offsets: Indices) -> Indices:
        return np.maximum(super().first_keys(offsets), self.opening + self.state.stale[:, None])

    def maps_of(self, heads: Indices) -> Maps:
        """For consecutive heads of one row."""
        first = int(heads[0]) % len(self.maps.keys)
        return (
            self.maps
            if len(heads) == len(self.maps.keys)
            else self.maps.changed(lambda own: own[first : first + len(heads)])
        )

    def leaving(self, heads: Indices, keys: Tensor, values: Tensor, end: int) -> tuple[Tensor, Tensor]:
        """The features and values of one row's tokens from the state's end to `end`, given the new ones."""
        held, begin = int(self.stored[heads[0]]), self.opening + int(self.state.stale[heads[0]])
        old, new = np.arange(begin, min(end, held)), slice(max(begin - held, 0), max(end - held, 0))
        sides = [keys[:, new].float(), values[:, new].float()]
        if len(old):
            stored = (
                own.read(np.repeat(heads, len(old)), np.tile(old, len(heads))) for own in (self.keys, self.values)
            )
            sides = [
                torch.cat([own.view(len(heads), len(old), -1), rest], dim=1)
                for own, rest in zip(stored, sides, strict=True)
            ]
        indices = np.arange(begin, begin + sides[0].shape[1])
        positions = torch.from_numpy(self.positions(np.full_like(indices, heads[0]), indices))
        return self.maps_of(heads).of_tokens(self.rotary.unrotate(sides[0], positions), sides[1])

    @torch.inference_mode(False)
    def absorb(self, new: NewKV, queries: Queries | None, quota: TokenBudget) -> None:
        state, rows = self.state, new.heads // (self.layers * self.kv_heads)
        for which in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows)) + 1):
            own = new.select(which)
            head, count, span = own.heads[0], int(own.counts[0]), slice(int(own.heads[0]), int(own.heads[-1]) + 1)
            end = int(self.stored[head]) + count - self.reach
            if (added := end - self.opening - int(state.stale[head])) > 0 and count:
                keys, values = (side.view(len(which), count, -1) for side in (own.keys, own.values))
                tokens = self.leaving(own.heads, keys, values, end)
                form = self.maps_of(own.heads).form(self.kind)
                sums = (form.step if added == 1 else form.add)(state.sums[span], int(state.counts[head]), *tokens)
                state.widen(sums.shape[1])
                state.sums[span] = sums
                state.counts[span] += added
                state.stale[span] += added
        super().absorb(new, queries, quota)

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
        self.state.widen(slots)
        return slots > 0

    def are_records_sound(self, heads: Indices) -> bool:
        counts, stale = self.state.counts[heads], self.state.stale[heads]
        is_within = (stale >= 0) & (stale <= np.maximum(self.stored[heads] - self.opening, 0)) & (counts >= stale)
        return bool(is_within.all()) and self.maps.form(self.kind).slots(int(counts.max())) <= self.state.sums.shape[1]


class LinearReader(BandReader):
    undoes_rotary = True

    def __init__(self, part: Linear, maps: dict[int, Maps], rotaries: dict[int, Rotary]) -> None:
        super().__init__(part.band, frozenset(maps))
        self.part, self.maps, self.rotaries = part, maps, rotaries
        self._joined: dict[int, Maps] = {}

    def joined(self, group: "KVCacheGroup") -> Maps:
        """All layers' heads along the first axis."""
        if group.layers[0] not in self._joined:
            every = [self.maps[layer] for layer in group.layers]
            tensors = (torch.cat([getattr(own, field.name) for own in every]) for field in fields(Maps))
            self._joined[group.layers[0]] = Maps(*tensors)
        return self._joined[group.layers[0]]

    def make_heads(self, pool: Pool, group: "KVCacheGroup", rows: int) -> GroupCache:
        return LinearGroupCache(pool, group, rows, self)

    def wrap(self, attend: SparseAttend, step: Step) -> SparseAttend:
        heads, to_band = step.heads, super().wrap(attend, step)
        assert isinstance(heads, LinearGroupCache)
        first, rows = step.by_head(heads.first_keys(step.offsets))[:, 0, 0], []
        for sequence, row, span in step.spans():
            head, tokens = int(heads.numbers(0)[sequence, 0]), span.stop - span.start
            count = int(heads.state.counts[head])
            seen = count + first[sequence, :tokens] - heads.opening - heads.state.stale[head]
            if seen[-1]:
                turn = heads.rotary.turning(
                    -torch.arange(heads.seen[head], heads.seen[head] + tokens), heads.keys.pool.device
                )
                rows.append((sequence, row, span, count, seen, turn))

        def attend_with_state(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            output, log_sum_exp = to_band(layer, queries, keys, values, **options)
            maps = self.maps[step.layers[layer]]
            form, by_kv_head = maps.form(self.part.kind), (heads.kv_heads, -1)
            for sequence, row, span, count, seen, turn in rows:
                numbers = heads.numbers(layer)[sequence]
                state = heads.state.sums[numbers[0] : numbers[-1] + 1]
                with torch.autocast(queries.device.type, enabled=False):
                    features, gates, levels = maps.of_queries(turn(queries[row, :, span]).unflatten(0, by_kv_head))
                    log_counts: Tensor | float = math.log(seen[-1])
                    if seen[-1] == count:
                        sums = form.read(state, features, levels)
                    else:
                        tokens = heads.leaving(
                            numbers, keys[row, :, span], values[row, :, span], first[sequence, len(seen) - 1]
                        )
                        counts = on_device(seen, queries.device)
                        sums, log_counts = (
                            form.chunked(state, count, features, levels, counts, *tokens),
                            counts.clamp(min=1).log(),
                        )
                    band = [own[row, span].transpose(0, 1).unflatten(0, by_kv_head) for own in (output, log_sum_exp)]
                    band[0].copy_(maps.merge(band[0], band[1], sums, gates, log_counts))
            return output, log_sum_exp

        return attend_with_state
