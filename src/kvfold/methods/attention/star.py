"""Star Attention: Efficient LLM Inference over Long Sequences (arXiv 2411.17116)."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_TOKENS


@dataclass(frozen=True, kw_only=True)
class Star(Method):
    """A prompt's context is read in blocks, each of which sees only itself and the anchor."""

    name = "star"
    axis = "pattern"

    block: int = 1024
    anchor: int | None = None
    """The first tokens. By default, the whole first block."""
    query: int = 128
    """A prompt's last tokens see everything, as a reply does. The question must lie in them."""

    def check(self) -> None:
        self._require("block", 16 <= self.block <= MAX_TOKENS, f"from 16 to {MAX_TOKENS}")
        self._require("anchor", 0 <= self.anchor_tokens <= self.block, f"from 0 to the block's {self.block}")
        self._require("query", 1 <= self.query <= MAX_TOKENS, f"from 1 to {MAX_TOKENS}")

    @property
    def anchor_tokens(self) -> int:
        return self.block if self.anchor is None else self.anchor

    @property
    def dense_tokens(self) -> int:
        """The first, which see everything in any case."""
        return self.block * (1 + (self.anchor_tokens == self.block))

    def context_of(self, prompt: int) -> int:
        """How many of a prompt's tokens come out as they would in any longer one."""
        return max(prompt - self.query, self.dense_tokens)
