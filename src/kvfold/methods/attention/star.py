"""Star Attention, as a sparse pattern.

The anchor's keys serve every block, which causality makes the same as encoding the anchor again for each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.attention.base import AttentionMethod, AttentionStep
from kvfold.methods.base import Paper
from kvfold.methods.lazy import np
from kvfold.paging.layout import MAX_TOKENS

if TYPE_CHECKING:
    from kvfold.kernels.backend import SparseAttend


@dataclass(frozen=True, kw_only=True)
class Star(AttentionMethod[None]):
    """A prompt's context is prefilled in blocks, each of which sees only itself and the anchor."""

    name = "star"
    papers = (
        Paper(
            "Star Attention",
            "2411.17116",
            "Acharya et al.",
            "Star Attention: Efficient LLM Inference over Long Sequences",
        ),
    )
    depends_on_passes = False
    supports_selection = True

    block: int = 1024
    anchor: int | None = None
    """How many of the first tokens are the anchor. By default, the whole first block."""
    query: int = 128
    """A prompt's last tokens see everything, as decoded tokens do. The question must lie in them."""

    def check(self) -> None:
        self.require("block", 16 <= self.block <= MAX_TOKENS, f"from 16 to {MAX_TOKENS}")
        self.require("anchor", 0 <= self._anchor_tokens <= self.block, f"from 0 to the block's {self.block}")
        self.require("query", 1 <= self.query <= MAX_TOKENS, f"from 1 to {MAX_TOKENS}")

    @property
    def _anchor_tokens(self) -> int:
        return self.block if self.anchor is None else self.anchor

    @property
    def _dense_tokens(self) -> int:
        """How many of the first tokens see everything in any case."""
        return self.block * (1 + (self._anchor_tokens == self.block))

    @property
    def anchored_blocks(self) -> tuple[int, int]:
        return self._anchor_tokens, self.block

    def context_len(self, prompt_len: int) -> int:
        return max(prompt_len - self.query, self._dense_tokens)

    def wrap(self, attend: SparseAttend, step: AttentionStep[None]) -> SparseAttend:
        if step.prompt_lengths is None or step.prompt_lengths.max() - self.query <= self._dense_tokens:
            return attend
        positions = step.positions
        is_context = positions < step.prompt_lengths[:, None] - self.query
        return step.restrict(attend, np.where(is_context, positions - positions % self.block, 0), self._anchor_tokens)
