"""The options `draft` and `draft_model`. Checking `draft` imports no torch."""

from dataclasses import dataclass
from typing import Self

from kvfold.methods.drafts.base import Drafter
from kvfold.utils.errors import RecipeError

DEFAULT_DRAFT = "auto"
_DEFAULT_DRAFTER = "text"

DraftOption = str | Drafter | None


@dataclass(frozen=True)
class DraftConfig:
    drafter: Drafter | None
    is_named: bool
    """Whether the user named it, so that it drafts even where rounding may change a token."""

    @classmethod
    def parse(cls, draft: DraftOption) -> Self:
        if not isinstance(draft, DraftOption):
            raise RecipeError(f"draft must be a name such as 'text', a Drafter or None, not {type(draft).__name__}.")
        if not isinstance(draft, str):
            return cls(draft, is_named=draft is not None)
        if (text := draft.strip().lower()) == "none":
            return cls(None, is_named=False)
        is_named = text != DEFAULT_DRAFT
        return cls(Drafter.parse(text if is_named else _DEFAULT_DRAFTER), is_named)

    def is_requested(self, draft_model: object | None) -> bool:
        """Return whether the user asked for drafts, by naming a drafter or by giving this draft model."""
        return self.is_named or draft_model is not None
