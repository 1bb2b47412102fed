"""All that a cache stores, for every layer and every row of the batch."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Self, cast

import numpy as np
import torch

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.padding import HIDDEN, LIVE, PADDING, PaddingMask, RaggedPaddingMask
from kvfold.cache.provenance import Provenance
from kvfold.cache.stored_inputs import attend_to_inputs
from kvfold.cache.tokens import LayerTokens, Pending
from kvfold.kernels.backend import Attend, SparseAttend
from kvfold.methods.attention.base import AttentionStep
from kvfold.models.recurrent import RecurrentPass
from kvfold.paging.budget import TokenBudget
from kvfold.paging.group_cache import GroupCache, NewKV
from kvfold.paging.indexing import Indices, Mask, is_full, on_device, ranges
from kvfold.paging.layout import MAX_TOKENS
from kvfold.paging.metadata import Queries
from kvfold.paging.pool import Pool
from kvfold.utils.devices.memory import DeviceFullError, has_room
from kvfold.utils.errors import InputError


class PagedKVCache:
    """Layers of one shape form a group, whose heads are planned and changed together."""

    def __init__(self, kv_config: KVCacheConfig, rows: int) -> None:
        self.kv_config = kv_config
        groups, every = kv_config.grouping.groups, kv_config.homes or kv_config.make_pools()
        homes = [every[group.shape.device, group.layers[0] in kv_config.projections] for group in groups]
        self.shapes = [group.shape for group in groups]
        self._offload_backends = [offload_backend for _, offload_backend in homes]
        self.members = [group.layers for group in groups]
        self.places = {
            layer: (group, place) for group, layers in enumerate(self.members) for place, layer in enumerate(layers)
        }
        self.groups = [kv_config.make_heads(*home, group, rows) for home, group in zip(homes, groups, strict=True)]
        self.padding_mask = PaddingMask(rows)
        self.states = {name: own.zeros(rows) for name, own in kv_config.spec.states.items()}
        self.shares = np.full(rows, np.inf)
        """The budgets that `keep` last gave the rows."""
        self.origin = Provenance.of_rows(rows)
        self.wait_for: Callable[[int | None], None] = lambda layer: None
        """Until a store has filled in this layer's pages, or with None all of them."""
        self.is_loading: Callable[[], bool] = lambda: False
        self.is_intact = True

    def layers(self) -> Iterator[tuple[int, GroupCache, Indices]]:
        """In the model's order, each with its group and the numbers of its heads in all rows."""
        for layer, (group, place) in sorted(self.places.items()):
            yield layer, self.groups[group], self.groups[group].numbers(place).ravel()

    def check_intact(self) -> None:
        if not self.is_intact:
            raise InputError("The cache was interrupted while it was storing tokens. Call reset(), or use a new one.")

    @property
    def nbytes(self) -> int:
        if not self.padding_mask.length:
            return 0
        return self.padding_mask.nbytes + self.state_bytes + sum(heads.nbytes for heads in self.groups)

    @property
    def state_bytes(self) -> int:
        return self.padding_mask.rows * self.kv_config.spec.state_bytes

    @property
    def bytes_beside_pages(self) -> int:
        return max(self.nbytes - sum(stream.page_bytes for heads in self.groups for stream in heads.streams), 0)

    @property
    def offloaded_bytes(self) -> int:
        return sum(heads.keys.offloaded_bytes + heads.values.offloaded_bytes for heads in self.groups)

    @property
    def longest_head(self) -> int:
        return max(int(heads.stored.max()) for heads in self.groups)

    def select(self, rows: Indices) -> Self:
        """New contents that share the pages of these rows, which may repeat."""
        self.check_intact()
        other = copy.copy(self)
        other.shares, other.origin = self.shares[rows], self.origin.select(rows)
        other.groups = [heads.select(rows) for heads in self.groups]
        other.padding_mask = self.padding_mask.select(rows)
        if self.states and not np.array_equal(rows, np.arange(self.padding_mask.rows)):
            other.states = {name: own[on_device(rows, own.device)] for name, own in self.states.items()}
        return other

    def fork(self) -> Self:
        return self.select(np.arange(self.padding_mask.rows))

    def join(self, others: Sequence[Self]) -> Self:
        """New contents that share the pages of these rows and then the others'. All have one home, and no padding."""
        joined, every = copy.copy(self), [self, *others]
        joined.groups = [
            first.join(rest) for first, *rest in zip(*(kv_cache.groups for kv_cache in every), strict=True)
        ]
        joined.padding_mask = RaggedPaddingMask.of_counts(
            np.concatenate([own.padding_mask.live_counts for own in every])
        )
        joined.states = {name: torch.cat([own.states[name] for own in every]) for name in self.states}
        joined.shares = np.concatenate([own.shares for own in every])
        joined.origin = Provenance(np.concatenate([own.origin.cacheable_prefix_len for own in every]))
        return joined

    def recur(self, count: int, drafts: int = 0) -> RecurrentPass:
        """The states for a pass of this many tokens."""
        is_stepwise = self.kv_config.spec.scan_forgets and self.padding_mask.length > 0
        return RecurrentPass(self.states, count, drafts, is_stepwise=is_stepwise)

    def prepare(self, group: int, sequences: Indices, prompt: Indices | None = None) -> Attend:
        """One group's attention, for a step with these new tokens, which may be part of prompts of these lengths."""
        kv_config, shape, layers = self.kv_config, self.shapes[group], self.members[group]
        plan = self.groups[group].plan(sequences)
        if layers[0] in kv_config.projections:
            return attend_to_inputs(plan, shape, [kv_config.projections[layer] for layer in layers])
        attend, worker_pool = kv_config.group_kernels[group].prepare(plan), self._offload_backends[group].worker_pool
        for binding in kv_config.grouping.groups[group].bindings:
            sinks = kv_config.recipe.scorer.sinks if kv_config.recipe.scorer else 0
            step = AttentionStep(binding.state, self.groups[group], layers, sequences, prompt, sinks)
            attend = binding.method.wrap(cast(SparseAttend, attend), step)
        return worker_pool.join(attend, plan, group) if worker_pool else attend

    def fit_in(self, resident: int, counts: Indices) -> None:
        """Shares this much memory among the groups that spill, for when each row has `counts` more tokens."""
        if not resident:
            for spiller in filter(None, (heads.spiller for heads in self.groups)):
                spiller.quota = 0
            return
        spillers, resident = [], resident - self.state_bytes
        for heads in self.groups:
            assert heads.spiller is not None
            longest = min(int((heads.stored + _for_heads(heads, counts)).max()), heads.window or MAX_TOKENS)
            resident -= heads.most_bytes_spilled(longest, longest, 0)
            pages = longest // heads.spiller.block.keys.tokens + 1
            spillers.append((heads.spiller, pages, pages * len(heads.evicted) * heads.spiller.block.nbytes))
        # Every group keeps the same share of its pages.
        wanted = sum(size for *_, size in spillers)
        for spiller, pages, _ in spillers:
            spiller.quota = min(pages * max(resident, 0) // wanted, MAX_TOKENS)

    def decodes_in_place(self) -> bool:
        """Whether one more token in each row takes no new page, and no copy of a shared one."""
        return all(heads.cursors() for heads in self.groups)

    def may_spill(self, valid: Mask) -> bool:
        """Whether storing these tokens could write to the next tier."""
        return any(
            heads.spiller and heads.spiller.is_due(heads.keys, heads.values, _for_heads(heads, valid.sum(1)))
            for heads in self.groups
        )

    def bytes_after(self, valid: Mask, certain: int) -> int:
        """The heads' size once these tokens are stored. If only the first `certain` may be, it is an upper bound."""
        total = self.state_bytes
        for heads in self.groups:
            counts, least = (_for_heads(heads, part.sum(1)) for part in (valid, valid[:, :certain]))
            total += heads.bytes_after(heads.numbers().ravel(), counts, least)
        return total

    def most_bytes(self, tokens: int, longest: int) -> int:
        """An upper bound for heads that hold `tokens` on average, and none more than `longest`."""
        return self.state_bytes + sum(_most_bytes(heads, tokens, longest) for heads in self.groups)

    def most_bytes_uncut(self, counts: Indices) -> int:
        """An upper bound once each row has this many more tokens."""
        after = [(heads, heads.stored + _for_heads(heads, counts)) for heads in self.groups]
        sizes = (_most_bytes(heads, math.ceil(stored.mean()), int(stored.max())) for heads, stored in after)
        return self.state_bytes + sum(sizes)

    def unpacked_bytes(self, tokens: int) -> int:
        """The size of this many pending tokens."""
        total = self.state_bytes * (tokens + 2) if tokens else 0  # a state for each, and the convolutions' inputs
        for shape, heads in zip(self.shapes, self.groups, strict=True):
            each = (heads.keys.layout.body.width + heads.values.layout.body.width) * getattr(
                torch, shape.head.dtype
            ).itemsize
            if self.kv_config.recipe.needs_queries:
                each += 4 * shape.group * (shape.query_width + 1)
            total += len(heads.evicted) * tokens * (each + heads.is_routed)
        return total

    def store(self, group: int, place: int | None, tokens: LayerTokens, valid: Mask, quota: TokenBudget) -> None:
        """Adds tokens to one layer of a group, or to all of them. `advance` must follow once all layers have them."""
        heads, keys, values = self.groups[group], tokens.keys, tokens.values
        if place is None and valid.shape[1] == 1 and is_full(valid) and (cursors := heads.cursors()):
            heads.keys.append_at(cursors[0], keys)
            heads.values.append_at(cursors[1], values)
            return
        numbers = heads.numbers(place)
        dtype = getattr(torch, self.shapes[group].head.dtype)
        if valid.all():
            keys, values = keys.flatten(0, -2), values.flatten(0, -2)
        else:
            # By index, since a mask would make the host wait for a GPU to count it.
            real = on_device(np.flatnonzero(np.broadcast_to(valid[:, None, None], keys.shape[:-1])), keys.device)
            keys, values = (own.flatten(0, -2).index_select(0, real) for own in (keys, values))
        routed = None
        if tokens.routed is not None:
            is_real = np.broadcast_to(valid[:, None, None], tokens.keys.shape[:-1])
            routed = np.broadcast_to(tokens.routed.numpy(), is_real.shape)[is_real]
        counts = np.repeat(valid.sum(1), numbers.shape[1])
        new = NewKV(numbers.ravel(), counts, keys.to(dtype), values.to(dtype), routed)
        queries = None
        if tokens.queries is not None and tokens.log_sum_exp is not None:
            real_tokens = np.repeat(valid, numbers.shape[1], axis=0)
            positions = np.where(real_tokens, heads.seen[new.heads, None] + real_tokens.cumsum(1) - 1, -1)
            by_kv_head = (
                tensor.unflatten(2, (heads.kv_heads, -1)).flatten(0, 2).transpose(1, 2)
                for tensor in (tokens.queries, tokens.log_sum_exp)
            )
            queries = Queries(next(by_kv_head), next(by_kv_head), positions)
        with torch.autocast(keys.device.type, enabled=False):
            heads.absorb(new, queries, quota)

    def cut(self, quota: TokenBudget) -> None:
        """Evicts down to the quota, with no new tokens."""
        for heads in self.groups:
            heads.cut(quota)

    def advance(self, valid: Mask, quota: TokenBudget) -> None:
        self.padding_mask = self.padding_mask.extended(valid)
        if quota.is_share:
            self.shares = np.where(valid.any(1), quota.budgets, self.shares)
        self.is_intact = True

    def check_room(self, tokens: int) -> None:
        """Raises unless each GPU has what storing this many tokens in place could take, for good or for a moment."""
        if not self.kv_config.spec.is_on_gpu:
            return
        sizes: Counter[Pool] = Counter()
        for heads in self.groups:
            sizes[heads.keys.pool] += heads.working_bytes(tokens)
        for pool, size in sizes.items():
            pool.working_bytes = size
            if not has_room(pool.device, size):
                raise DeviceFullError

    def store_pending(
        self, pending: Pending, quota: TokenBudget, after_layer: Callable[[], None] | None = None
    ) -> None:
        """With `after_layer`, a layer at a time, which is slower and makes smaller copies."""
        states = pending.states
        if pending.valid.size:
            self.check_room(pending.valid.shape[1])
            self.is_intact = False
            for group, tokens in enumerate(pending.groups):
                if not after_layer:
                    self.store(group, None, tokens, pending.valid, quota)
                    continue
                for place in range(tokens.keys.shape[1]):
                    self.store(group, place, tokens.layer(place), pending.valid, quota)
                    after_layer()
            self.advance(pending.valid, quota)
        self.states = states

    def crop(self, count: int) -> None:
        """Removes the last `count` columns, or raises and changes nothing."""
        marks = self.padding_mask.all_marks()
        kept = self.padding_mask.length - count
        if not self._rewind((marks[:, kept:] != PADDING).sum(1)):
            raise InputError(
                f"Cannot crop {count} tokens: the cache has let go of older ones that it would need again, as "
                "eviction and sliding or recurrent layers do, or of their order (zipcache). Take a fork() to return "
                "to, or call activate_past_recording() before the pass."
            )
        self.padding_mask = PaddingMask.of(marks[:, :kept])
        may_lose_question = self.kv_config.recipe.splits_prompts
        self.origin = self.origin.cropped(self.padding_mask.live_counts, forgets_the_rest=may_lose_question)

    def _rewind(self, counts: Indices) -> bool:
        self.wait_for(None)
        if self.states and counts.any():
            return False
        possible = all(heads.can_rewind(_for_heads(heads, counts)) for heads in self.groups)
        if possible:
            for heads in self.groups:
                heads.rewind(_for_heads(heads, counts))
            # A scorer's records, and a pattern that looks ahead, still show the tokens that have gone.
            if self.kv_config.recipe.needs_queries or self.kv_config.recipe.looks_ahead:
                self.origin = self.origin.cacheable_up_to(np.where(counts > 0, 0, MAX_TOKENS))
            if limit := self.kv_config.spec.rotary_limit:  # a text that is short again keeps the keys of a long one
                held = self.padding_mask.live_counts
                self.origin = self.origin.cacheable_up_to(
                    np.where((held > limit) & (held - counts <= limit), 0, MAX_TOKENS)
                )
        return possible

    def hide(self, hidden: Mask) -> None:
        """Drops the stored tokens at these [rows, columns], such as the filler after a row's reply had ended."""
        marks = self.padding_mask.all_marks()
        stays = (marks != PADDING) & ~hidden
        self.wait_for(None)
        all_at_the_end = not (stays & (hidden.cumsum(1) > 0)).any()
        if all_at_the_end and self._rewind(hidden.sum(1)):
            marks[hidden] = PADDING
        elif not all(heads.can_hide for heads in self.groups):
            raise InputError(
                f"{self.kv_config.recipe} cannot hide tokens that its state may have taken in. Leave the filler after "
                "a row's reply unmasked, or give each row a cache of its own."
            )
        else:
            before = ((marks != PADDING) & (hidden.cumsum(1) == 0)).sum(1)
            self.origin = self.origin.cacheable_up_to(np.where(hidden.any(1), before, MAX_TOKENS))
            marks[hidden] = HIDDEN
            for row in np.flatnonzero(hidden.any(1)).tolist():
                self._keep_positions(row, marks[row][marks[row] != PADDING] == LIVE)
        self.padding_mask = PaddingMask.of(marks)

    def _keep_positions(self, row: int, kept: Mask) -> None:
        for heads in self.groups:
            for place in range(heads.layers):
                numbers = heads.numbers(place)[row]
                owners, indices = ranges(heads.keys.start[numbers], heads.keys.length[numbers])
                stays = kept[heads.positions(numbers[owners], indices)]
                heads.keep(numbers, np.bincount(owners[stays], minlength=len(numbers)), indices[stays])

    def tokens_stored(self) -> float:
        return float(np.concatenate([heads.stored for heads in self.groups]).mean())

    def bytes_16bit(self, counts: Indices) -> int:
        """The size of a plain 16-bit cache whose rows have seen this many tokens."""
        lengths = counts.tolist()
        total: int = (len(lengths) - lengths.count(0)) * self.kv_config.spec.state_bytes
        for shape, layers in self.kv_config.spec.alike.items():
            tokens = sum(min(length, shape.window - 1) for length in lengths) if shape.window else sum(lengths)
            total += tokens * layers * shape.kv_heads * shape.head.token_bytes_16bit
        return total


def _most_bytes(heads: GroupCache, tokens: int, longest: int) -> int:
    room = heads.window - 1 if heads.window else longest
    return heads.most_bytes(min(tokens, room), min(longest, room))


def _for_heads(heads: GroupCache, per_row: Indices) -> Indices:
    return np.repeat(per_row, heads.layers * heads.kv_heads)
