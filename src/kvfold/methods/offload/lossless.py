"""`lossless`: the 16-bit cache lies in a file, and one read of it verifies several tokens.

The model drafts them on the few tokens that the last verification attended to most, which stay in memory.
"""

from dataclasses import dataclass

from kvfold.methods.base import Method, ModelTraits
from kvfold.methods.offload.base import Placement
from kvfold.utils.errors import RecipeError

_LEAST_TOKENS, _MOST_TOKENS = 16, 1 << 20


@dataclass(frozen=True, kw_only=True)
class Lossless(Placement):
    name = "lossless"
    default_format = "f16"
    is_lossless = True
    is_transparent = True

    top: int = 512
    """The tokens that each KV head keeps in memory."""

    def check(self) -> None:
        self.require("top", _LEAST_TOKENS <= self.top <= _MOST_TOKENS, f"from {_LEAST_TOKENS} to {_MOST_TOKENS}")

    def conflict(self, other: Method) -> str | None:
        return None if other.name == self.default_format else "it gives the output of f16, and takes no other part"

    def check_model(self, model: ModelTraits) -> None:
        if model.has_recurrent_layers:
            raise RecipeError("lossless needs drafts, which recurrent layers cannot take back. Use offload+f16.")

    @property
    def draft_cache_tokens(self) -> int:
        return self.top
