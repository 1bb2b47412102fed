"""The role of a format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from kvfold.methods.base import Method
from kvfold.paging.layout import HeadShape, Layouts


@dataclass(frozen=True, kw_only=True)
class Format(Method, ABC):
    """Chooses the pages that hold a head's keys and values, and how many tokens stay exact."""

    slot = "format"
    family = "Compression"
    keys_always_by_channel: ClassVar[bool] = False
    """Whether it quantises keys by channel even when they are asked to be `movable`."""

    @abstractmethod
    def layouts(self, head: HeadShape, *, movable: bool = False) -> Layouts:
        """Return the layouts of keys and of values. Raise RecipeError if the format does not suit the head.

        `movable` asks, where the format allows it, for keys that survive compaction without being encoded again.
        """

    @property
    def levels(self) -> tuple[str, ...]:
        """If it has no pages of its own: the recipes that a cache downgrades through as it grows."""
        return ()
