"""Verifies drafts: a pass over each row's next token and its drafts, of which only the accepted ones are stored."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.draft_cache import DraftCache
from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.layer_tokens import PendingTokens
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.kernels.backend import Attend
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Indices, all_valid, on_device, ranges
from kvfold.paging.layout import MAX_TOKENS


class VerificationBatch(ForwardBatch):
    """The rows' tokens lie side by side in one row, so that drafts of different lengths need no padding.

    In place of `commit`, call `finish_pass`, sample, and give its pending tokens to `store_accepted`.
    """

    def __init__(
        self,
        kv_cache: PagedKVCache,
        budget: TokenBudget,
        rows: Sequence[Sequence[int]],
        draft_caches: Sequence[DraftCache | None] = (),
    ) -> None:
        token_ids = [token for row in rows for token in row]
        count = len(token_ids)
        super().__init__(
            kv_cache,
            all_valid(1, count),
            budget,
            token_ids=token_ids,
            deferred=count,
            drafts=count,
            draft_caches=draft_caches,
        )
        self._counts = np.array([len(row) for row in rows])
        self._starts = self._counts.cumsum() - self._counts

    @functools.cached_property
    def positions(self) -> Tensor:
        return torch.from_numpy(self.flat_positions).view(1, 1, -1)

    @property
    def flat_positions(self) -> Indices:
        return ranges(self._past_lengths, self._past_lengths + self._counts)[1]

    def _plan(self, group: int) -> Attend:
        return self._plan_verification(group, np.stack([np.zeros_like(self._starts), self._starts, self._counts], 1))

    def store_accepted(self, pending: PendingTokens, counts: Sequence[int]) -> None:
        """Store each row's first `counts` tokens. The others leave no trace."""
        offsets = np.arange(max(counts))
        valid = offsets < np.array(counts)[:, None]
        columns = self._starts[:, None] + offsets * valid

        def by_row(packed: Tensor) -> Tensor:
            chosen = packed[0].index_select(2, on_device(columns.ravel(), packed.device))
            return torch.unflatten(chosen, 2, columns.shape).movedim(2, 0).contiguous()

        groups = [tokens.map(by_row) for tokens in pending.groups]
        self.kv_cache.store_pending(PendingTokens(valid, groups, False, pending.recurrent), self.budget)


def why_no_drafts(kv_config: KVCacheConfig) -> str | None:
    """Return why a cache cannot verify drafts, or None if it can."""
    recipe = kv_config.recipe
    if kv_config.spec.states:
        return "the model's recurrent layers cannot take a token back"
    for method in recipe.methods:
        if method.acts_only_in_decode or method in recipe.attention_methods:
            return f"{method.name} attends otherwise in a pass of several tokens than in a decode step"
    layouts = (layout for group in kv_config.grouping.groups for layout in group.layouts)
    if any(layout.step == 1 and not layout.body.is_plain for layout in layouts):
        return f"{recipe.format.name} quantises a token in every step, which the later tokens of a draft would not see"
    if recipe.placement and recipe.placement.uses_workers:
        return "its workers take one token of each sequence at a time"
    return None


def longest_unchanged_text(kv_config: KVCacheConfig, *, is_native: bool, has_quantized_weights: bool) -> int:
    """Return the length of text up to which drafts change no result.

    The native decoder gives a verified token the same bits as a decode step, until a window slides. Elsewhere the last
    bits differ, which stays negligible only if nothing is rounded to fewer bits afterwards.
    """
    recipe, grouping = kv_config.recipe, kv_config.grouping
    if recipe.scorer or recipe.coded_format or kv_config.spec.is_on_gpu:
        return 0
    if not has_quantized_weights and all(group.layouts[0].body.kind == "float32" for group in grouping.groups):
        return MAX_TOKENS
    return min(group.shape.window or MAX_TOKENS for group in grouping.groups) if is_native and grouping.is_direct else 0
