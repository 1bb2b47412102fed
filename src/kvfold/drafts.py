"""Drafters, and what a plug-in needs. Importing a drafter's class here registers its name."""

from kvfold.methods.drafts.base import Drafter, DraftRequest
from kvfold.methods.drafts.text import Text

__all__ = ["DraftRequest", "Drafter", "Text"]
