"""Quest."""

from dataclasses import dataclass

from kvfold.methods.attention.base import AttentionMethod
from kvfold.methods.base import Paper
from kvfold.paging.layout import CODE_BLOCK, MAX_TOKENS, HeadShape, Layouts, Selection
from kvfold.utils.errors import RecipeError


@dataclass(frozen=True, kw_only=True)
class Quest(AttentionMethod[None]):
    """A decode step reads the newest page, and those whose keys could score highest. Nothing is evicted."""

    name = "quest"
    slot = "page selection"
    papers = (
        Paper(
            "Quest", "2406.10774", "Tang et al.", "Quest: Query-Aware Sparsity for Efficient Long-Context LLM Inference"
        ),
    )
    family = "Hybrid memory"
    changes_prefill = False
    depends_on_passes = False
    needs_full_attention = False

    top: int = 1024
    """Tokens that each KV head reads."""
    page: int = 16
    dense_layers: int = 2
    """The model's first layers read everything."""

    def check(self) -> None:
        self.require("page", self.page in (1, 2, 4, 8, 16, 32, 64), "a power of two from 1 to 64")
        self.require(
            "top", 2 * self.page <= self.top <= MAX_TOKENS, f"from two pages ({2 * self.page}) to {MAX_TOKENS}"
        )
        self.require("dense_layers", 0 <= self.dense_layers <= 10_000, "from 0 to 10000")

    @property
    def selection(self) -> Selection:
        # The newest page is not full and has no summary, so it is read in any case.
        return Selection("boxes", self.top // self.page - 1, self.page, dense_layers=self.dense_layers)

    def acts_on(self, layer: int) -> bool:
        return False  # the kernels carry out its `selection`, so attention needs no wrapping

    def adapt(self, layouts: Layouts, head: HeadShape) -> Layouts:
        keys, values = layouts
        if not keys.body.is_packed:
            return keys.in_pages_of(max(self.page, CODE_BLOCK)), values.in_pages_of(max(self.page, CODE_BLOCK))
        if self.page > keys.body.tokens:
            raise RecipeError(f"quest: page ({self.page}) must not exceed the format's group ({keys.body.tokens}).")
        return layouts
