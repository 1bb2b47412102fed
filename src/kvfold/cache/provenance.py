"""Which tokens and which model made a cache, and how much of it may be stored under its ids."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.token_log import UNKNOWN, TokenLog, are_ids
from kvfold.methods.recipe import Recipe
from kvfold.models.identity.fingerprint import ModelIdentity
from kvfold.models.probe import ModelSpec
from kvfold.paging.indexing import Indices, Mask
from kvfold.paging.layout import MAX_TOKENS


@dataclass(frozen=True)
class Provenance:
    cacheable_prefix_len: Indices
    """For each row, how many of its first tokens are a function of the ids up to them. That ends where tokens are
    hidden, where beams begin, and at a pass that `after_pass` finds out of the ordinary."""
    tokens: TokenLog | None = None
    """None in an engine, whose requests hold their ids."""
    model: ModelIdentity | None = None
    """The model that made the first token."""
    is_shifted: bool = False
    has_beams: bool = False
    has_long_rope: bool = False
    """Whether the keys have the frequencies that a `longrope` model uses past its original length."""

    @classmethod
    def of_rows(cls, rows: int) -> Self:
        return cls(np.full(rows, MAX_TOKENS))

    def select(self, rows: Indices) -> Self:
        return replace(
            self, cacheable_prefix_len=self.cacheable_prefix_len[rows], tokens=self.tokens and self.tokens.select(rows)
        )

    def token_keys(self, count: int) -> Indices:
        """[rows, count], of the first columns."""
        return self.tokens.first(count) if self.tokens else np.full((len(self.cacheable_prefix_len), count), UNKNOWN)

    def with_tokens(self, seen: int, keys: Indices, held: Indices, valid: Mask) -> Self:
        """After a pass of these token keys, for rows that have seen `seen` columns and hold `held` tokens."""
        tokens = (self.tokens or TokenLog.of(keys[:, :0])).extended(seen, keys)
        if not (is_foreign := valid & ~are_ids(keys)).any():
            return replace(self, tokens=tokens)
        before = held + (valid & (is_foreign.cumsum(1) == 0)).sum(1)
        return replace(self, tokens=tokens).cacheable_up_to(np.where(is_foreign.any(1), before, MAX_TOKENS))

    def cacheable_up_to(self, counts: Indices | int) -> Self:
        return replace(self, cacheable_prefix_len=np.minimum(self.cacheable_prefix_len, counts))

    def after_pass(self, spec: ModelSpec, held: Indices, valid: Mask, positions: Tensor | None) -> Self:
        """For rows that hold `held` tokens, and get the `valid` ones."""
        after, limit = held + valid.sum(1), spec.rotary_limit
        is_odd = np.full(len(held), any(torch.is_autocast_enabled(device.type) for device in spec.devices))
        if spec.states:  # which go on changing while a row is padded
            is_odd |= (~valid & (held[:, None] + valid.cumsum(1) > 0)).any(1)
        if positions is not None:
            is_odd |= ((positions.cpu().numpy() != held[:, None] + valid.cumsum(1) - 1) & valid).any(1)
        if limit and (held.max() + valid.shape[1] if positions is None else int(positions.max()) + 1) > limit:
            # The whole batch gets the frequencies of a long text, which short rows and earlier passes would not.
            is_mixed = (after <= limit) | ((held > 0) & (held <= limit)) | (not spec.needs_restart)
            return self.cacheable_up_to(np.where(is_mixed, 0, np.where(is_odd, held, MAX_TOKENS)))
        return self.cacheable_up_to(np.where(is_odd, held, MAX_TOKENS)) if is_odd.any() else self

    def up_to_context(self, recipe: Recipe, held: Indices, valid: Mask, prompt_lengths: Indices | None) -> Self:
        """After a pass of a recipe that `splits_prompts`: tokens past the context differ in a longer prompt."""
        lengths = [0] if prompt_lengths is None else prompt_lengths.tolist()
        context = np.maximum(held, [recipe.context_len(length) for length in lengths])
        return self.cacheable_up_to(np.where(held + valid.sum(1) > context, context, MAX_TOKENS))

    def cropped(self, counts: Indices, *, forgets_the_rest: bool = False) -> Self:
        """Rows that now have `counts` tokens."""
        return replace(
            self,
            cacheable_prefix_len=np.where(
                (self.cacheable_prefix_len >= counts) & forgets_the_rest, MAX_TOKENS, self.cacheable_prefix_len
            ),
        )

    def restored(self, cacheable_prefix_len: Indices, is_shifted: bool) -> Self:
        return replace(self, cacheable_prefix_len=cacheable_prefix_len.clip(0, MAX_TOKENS), is_shifted=is_shifted)
