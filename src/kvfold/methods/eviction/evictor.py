"""Heads that evict: they record what their scorer needs, and cut themselves back to a budget."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvfold.kernels.backend import AttentionBackend
from kvfold.methods.eviction.budget import layer_budget
from kvfold.methods.eviction.selection import Scores, choose
from kvfold.methods.eviction.streaming import Streaming
from kvfold.methods.eviction.trackers import (
    AttentionTotals,
    OriginalSinks,
    QueryMoments,
    RecentQueries,
    Residue,
    StatefulGroupCache,
)
from kvfold.methods.eviction.view import Candidates, HeadView
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import LayerShape
from kvfold.models.rotary import Rotary
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import TOKENS_CUT_AT_ONCE, NewKV
from kvfold.paging.indexing import Indices, on_device, ranges
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool
from kvfold.utils.errors import RecipeError

_LARGEST = float(np.finfo(np.float32).max)


class EvictingGroupCache(StatefulGroupCache):
    evicts = True
    residue: Residue | None = None

    @torch.inference_mode(False)
    def __init__(
        self,
        pool: Pool,
        recipe: Recipe,
        shape: LayerShape,
        *,
        sequences: int,
        members: list[int],
        kernel: AttentionBackend,
        rotaries: dict[int, Rotary],
    ) -> None:
        assert recipe.scorer is not None
        self.recipe, self.scorer, self.shape = recipe, recipe.scorer, shape
        self.members, self.kernel, self.rotaries = members, kernel, rotaries
        self.window_counts_slots = isinstance(self.scorer, Streaming) and self.scorer.shift
        keys, values = recipe.layouts(shape.head)
        super().__init__(
            pool, (keys, values), sequences=sequences, layers=len(members), kv_heads=shape.kv_heads, window=shape.window
        )
        needs, count, width, device = self.scorer.needs, len(self.evicted), keys.body.width, shape.device
        half, dtype = (
            getattr(torch, shape.head.half_dtype),
            getattr(torch, keys.exact_dtype if keys.residual else keys.body.kind),
        )
        self.totals = AttentionTotals(count, device) if needs.total_attention else None
        self.recent = (
            RecentQueries(count, needs.last_queries, shape.group, shape.query_width, half, device)
            if needs.last_queries
            else None
        )
        self.moments = QueryMoments(count, shape.group, width, device) if needs.query_moments else None
        self.sinks = OriginalSinks(count, self.scorer.sinks, width, dtype, device) if self.window_counts_slots else None

    def layer_of(self, head: int) -> int:
        return self.members[head // self.kv_heads % self.layers]

    def make_room_for(self, sizes: Callable[[str], int], heads: Indices) -> bool:
        if not self.totals:
            return True
        self.totals.resize(width := sizes("totals.totals") // 4)
        return bool(width >= self.stored[heads].max())

    @torch.inference_mode(False)
    def keep(self, heads: Indices, counts: Indices, indices: Indices, new: NewKV | None = None) -> None:
        if self.totals:
            self.totals.keep(heads, counts, indices - np.repeat(self.keys.start[heads], counts))
        super().keep(heads, counts, indices, new)

    @torch.inference_mode(False)
    def rewind(self, counts: Indices) -> None:
        super().rewind(counts)
        if self.totals:
            self._keep_totals(self.numbers().ravel(), np.zeros_like(counts))
        if self.recent:
            self.recent.forget_from(self.seen)

    def _keep_totals(self, heads: Indices, first: Indices) -> None:
        assert self.totals is not None
        stored = self.stored[heads]
        self.totals.resize(max(int((first + stored).max()), self.totals.totals.shape[1]))
        self.totals.keep(heads, stored, ranges(first, first + stored)[1])

    def no_arrivals(self, heads: Indices) -> NewKV:
        keys, values = (torch.empty(0, width, device=self.shape.device) for width in self.shape.head.padded_widths)
        return NewKV(heads, np.zeros_like(heads), keys, values)

    def _append(self, new: NewKV) -> None:
        start = self.keys.start[new.heads]
        self.append(new.heads, new.counts, new.keys, new.values)
        if self.totals and (slid := self.keys.start[new.heads] - start).any():
            self._keep_totals(new.heads, slid)

    @torch.inference_mode(False)
    def absorb(self, new: NewKV, queries: Queries | None, quota: TokenBudget) -> None:
        """Stores the tokens of whole layers, and cuts those layers that are over their budget."""
        with torch.autocast(self.shape.device.type, enabled=False):
            # A row that has only padding in this pass has no new share.
            active = (new.counts[:: self.kv_heads] > 0) | (not quota.is_share)
            if self.totals and not quota.is_prompt:
                # Cheaper than staging the keys for the tally, and a reply's tokens are stored exactly at first.
                self._append(new)
                new = self.no_arrivals(new.heads)
            moments = self._track(new, queries, quota) if queries else {}
            budgets, targets = self._budgets(new, quota)
            due = active & (targets >= 0)
            others = np.flatnonzero(np.repeat(~due, self.kv_heads))
            if new.counts[others].any():
                self._append(new.select(others))
            for layers in self._batches(np.flatnonzero(due), new):
                which = (layers[:, None] * self.kv_heads + np.arange(self.kv_heads)).ravel()
                newest = queries.select(which) if queries and self.recent else None
                self._cut(Candidates(self, new.select(which), newest, moments), budgets[layers], targets[layers])
            if self.totals:
                self.totals.resize(int(self.stored.max()))

    def _track(self, new: NewKV, queries: Queries, quota: TokenBudget) -> dict[int, tuple[Tensor, Tensor]]:
        if self.totals:
            self.totals.add(new.heads, Candidates(self, new, queries).pass_attention())
        if self.recent:
            self.recent.remember(new.heads, queries)
        moments = {}
        if self.moments and quota.is_prompt:
            for head, vectors, positions in zip(new.heads.tolist(), queries.vectors, queries.positions, strict=True):
                counted = np.flatnonzero(positions >= self.scorer.sinks)
                rotary = self.rotaries[self.layer_of(head)]
                moments[head] = self.moments.update(
                    head, vectors[on_device(counted, vectors.device)], positions[counted], rotary
                )
        return moments

    def _budgets(self, new: NewKV, quota: TokenBudget) -> tuple[Indices, Indices]:
        """For each layer of each row among the heads: its budget, and how many tokens to cut it to, or -1."""
        firsts = new.heads[:: self.kv_heads]
        budgets, targets = np.full((2, len(firsts)), -1)
        counts = (self.stored[new.heads] + new.counts).reshape(-1, self.kv_heads).sum(1) / self.kv_heads
        seen = (self.seen[new.heads] + new.counts)[:: self.kv_heads]
        room = self.window - 1 if self.window else np.inf
        for index, (head, count, tokens) in enumerate(
            zip(firsts.tolist(), counts.tolist(), seen.tolist(), strict=True)
        ):
            row, place = divmod(head // self.kv_heads, self.layers)
            mean = float(quota.budgets[row])
            if math.isinf(mean):
                continue
            budget = layer_budget(self.recipe, place, self.layers, mean, tokens)
            limit = budget if quota.is_prompt else budget + self.scorer.slack_for(int(mean))
            # Shifted sinks must be rescued before they slide out; other scorers let the window do its work first.
            over = count > min(limit, room) if self.window_counts_slots else min(count, room) > limit
            if over and budget < room:
                budgets[index] = budget
                targets[index] = budget if quota.is_share else self.scorer.cut_to(int(min(count, room)), budget)
        return budgets, targets

    def _batches(self, layers: Indices, new: NewKV) -> Iterator[Indices]:
        if len(layers):
            sizes = (self.stored[new.heads] + new.counts).reshape(-1, self.kv_heads).sum(1)[layers]
            yield from np.split(layers, np.flatnonzero(np.diff(sizes.cumsum() // TOKENS_CUT_AT_ONCE)) + 1)

    def _cut(self, candidates: Candidates, budgets: Indices, targets: Indices) -> None:
        kept: list[Indices] = []
        allocator = self.recipe.head_allocator
        every = [HeadView(candidates, index) for index in range(len(candidates.heads))]
        ranked = self._ranked(every, np.repeat(budgets, self.kv_heads).tolist())
        for index, target in enumerate(targets.tolist()):
            layer = slice(index * self.kv_heads, (index + 1) * self.kv_heads)
            views, scores, positions = every[layer], ranked[layer], [view._positions for view in every[layer]]
            reserved = allocator.reserved(target) if allocator else target
            chosen = choose(scores, positions, reserved=reserved, total=target * self.kv_heads if allocator else 0)
            kept += [own + view.entries.start for own, view in zip(chosen, views, strict=True)]
        self._keep_entries(candidates, kept)
        if self.sinks:
            self._shift_sinks(candidates.heads, self.sinks)

    @torch.inference_mode(False)
    def cut_by_replay(self, row: int, scores: Tensor, quota: TokenBudget) -> None:
        """KVzip's cut, from `scores` [heads, positions]. Without an allocator, all layers and heads compete."""
        numbers = self.numbers()[row]
        layers = [
            Candidates(self, self.no_arrivals(heads), replay=own)
            for heads, own in zip(numbers.reshape(self.layers, -1), scores.split(self.kv_heads), strict=True)
        ]
        if self.recipe.head_allocator or self.recipe.layer_allocator:
            for candidates in layers:
                budgets, targets = self._budgets(candidates.new, quota)
                if targets[0] >= 0:
                    self._cut(candidates, budgets, targets)
            return
        views = [HeadView(candidates, index) for candidates in layers for index in range(self.kv_heads)]
        ranked, positions = self._ranked(views, [0] * len(views)), [view._positions for view in views]
        kept = choose(ranked, positions, reserved=0, total=math.ceil(quota.budgets[row] * len(views) - 1e-6))
        for index, candidates in enumerate(layers):
            self._keep_entries(candidates, kept[index * self.kv_heads : (index + 1) * self.kv_heads])

    def _ranked(self, heads: list[HeadView], budgets: list[int]) -> list[Scores]:
        """Each head's scores, with infinity for its protected tokens. They leave a GPU in one copy."""
        every = torch.cat([self._scores(head) for head in heads]).clamp(max=_LARGEST).cpu().numpy()
        ranked = np.split(every, np.cumsum([len(head._positions) for head in heads])[:-1])
        for head, budget, scores in zip(heads, budgets, ranked, strict=True):
            if np.isnan(scores).any():
                raise self._bad_scores(head, "NaN")
            sinks, recent = self.scorer.protected(budget)
            scores[(head._positions < sinks) | (head._positions >= head.tokens_seen - recent)] = np.inf
        return ranked

    def _scores(self, head: HeadView) -> Tensor:
        scores = self.scorer.score(head) if len(head._positions) else head.positions
        if not isinstance(scores, Tensor):
            raise self._bad_scores(head, type(scores).__name__)
        if scores.shape != head._positions.shape:
            raise self._bad_scores(head, f"shape {tuple(scores.shape)}")
        return scores.detach().to(self.shape.device, torch.float32)

    def _bad_scores(self, head: HeadView, found: str) -> RecipeError:
        return RecipeError(
            f"{self.scorer.name}: score() must return a tensor of {len(head._positions)} numbers without NaN, one for "
            f"each token. In layer {head.layer} it returned {found}."
        )

    def _keep_entries(self, candidates: Candidates, entries: list[Indices]) -> None:
        if self.residue:
            for head, kept, keys, values in zip(
                candidates.heads.tolist(), entries, candidates.keys, candidates.values, strict=True
            ):
                gone = on_device(np.delete(np.arange(len(keys)), kept), keys.device)
                self.residue.add(head, keys[gone], values[gone])
        counts = np.array([len(own) for own in entries])
        indices = np.concatenate(entries) + np.repeat(self.keys.start[candidates.heads], counts)
        self.keep(candidates.heads, counts, indices, candidates.new)

    def _shift_sinks(self, heads: Indices, originals: OriginalSinks) -> None:
        device = self.shape.device
        for head in heads.tolist():
            indices = np.arange(min(self.scorer.sinks, self.keys.length[head]))
            owners = np.full_like(indices, head)
            positions = self.positions(owners, indices)
            is_sink = positions < self.scorer.sinks
            if not is_sink.any():
                continue
            owners, indices, slots = owners[is_sink], indices[is_sink], on_device(positions[is_sink], device)
            if not originals.saved[head]:
                originals.keys[head, slots] = self.keys.read(owners, indices).to(originals.keys.dtype)
                originals.saved[head] = True
            moved = self.rotaries[self.layer_of(head)].rotate(
                originals.keys[head, slots], torch.tensor(self.evicted[head])
            )
            self.overwrite_keys(owners, indices, moved)
