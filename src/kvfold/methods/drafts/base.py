"""The role of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from kvfold.methods.plugin import Plugin

Guess = tuple[int, float]
"""A token id, and the chance that the model will choose it."""


@dataclass(eq=False)
class DraftRequest:
    """One request, as a drafter sees it."""

    token_ids: Sequence[int]
    """The prompt and the output so far. It grows between the steps."""
    prompt_len: int
    salt: str
    """Requests with different salts must learn nothing of each other's text, not even from their speed."""
    shared: dict[str, Any]
    """The same for all requests of an engine. It is the drafter's to fill, and to keep small."""
    state: Any = None
    """The drafter's, for as long as the request runs."""


@dataclass(frozen=True, kw_only=True)
class Drafter(Plugin, ABC):
    """Guesses a request's next tokens. The model verifies each, so a wrong guess costs only time."""

    registry: ClassVar[dict[str, Any]] = {}
    noun = "drafter"

    @abstractmethod
    def guess(self, request: DraftRequest, draft: Sequence[int]) -> Guess | None:
        """Guess the token that follows the request's tokens and then `draft`, or return None."""

    def finish(self, request: DraftRequest) -> None:
        """Called once, when the request has ended."""
