"""The role of a method that reuses earlier text anywhere in a prompt. `cache/blending/` carries it out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.base import Method, ModelTraits
from kvfold.methods.quant.base import Format
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.storage.base import StorageCodec
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from kvfold.methods.context import ModelContext
    from kvfold.models.rotary import Rotary

_RULES = "question", "deviation"


@dataclass(frozen=True, kw_only=True)
class Reuse(Method):
    """A prompt that has no earlier text in it is prefilled as it would be without such a method."""

    slot = "reuse"
    family = "Reuse"
    default_format = "f16"
    is_lossless = True
    is_transparent = True
    mla_conflict = "moves the keys of ordinary heads"

    recompute: float = 0.1
    """The share of the passages' tokens that is computed again. Their `first` tokens count towards it."""
    first: int = 16
    """How many of each passage's first tokens are always computed again."""
    rule: str = "question"
    """Which others are: those that the `question` attends to most, or those whose keys have the largest `deviation`."""

    def check(self) -> None:
        self.require("recompute", 0 <= self.recompute <= 1, "from 0 to 1")
        self.require("first", self.first >= 0, "0 or more")
        self.require("rule", self.rule in _RULES, " or ".join(_RULES))

    def conflict(self, other: Method) -> str | None:
        is_usual_format = isinstance(other, Format) and not (isinstance(other, CodedFormat) or other.levels)
        if isinstance(other, StorageCodec) or (is_usual_format and not other.changes_basis):
            return None
        return "it needs every token in memory, with keys as the model made them. Use it with f16, q8, q4, q2 or kvtc"

    def check_model(self, model: ModelTraits) -> None:
        if model.has_recurrent_layers or model.shares_kv:
            kind = "are recurrent" if model.has_recurrent_layers else "read the keys of other layers"
            raise RecipeError(f"blend moves each layer's keys to new positions, and some of this model's {kind}.")

    def find_rotaries(self, model: ModelContext) -> dict[int, Rotary]:
        """Return each layer's rotary embedding. Raises if the model's keys cannot be moved."""
        spec, context = model.spec, model.spec.context_length
        if any(window and (context is None or window <= context) for window in spec.windows):
            raise RecipeError("blend needs every token of an earlier text, and this model's sliding layers drop them.")
        if spec.rotary_limit is not None:
            raise RecipeError("blend cannot move this model's keys, as its rotary frequencies change with the length.")
        from kvfold.models.rotary import find_rotaries

        return find_rotaries(model.module)
