"""The contract of a format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import HeadShape, Layout


@dataclass(frozen=True, kw_only=True)
class Format(Method, ABC):
    """Chooses the pages that hold a head's keys and values, and how many tokens stay exact."""

    axis = "format"

    @abstractmethod
    def layouts(self, head: HeadShape, *, movable: bool = False) -> tuple[Layout, Layout]:
        """The layouts of keys and of values. Raises `RecipeError` if the format does not suit the head.

        `movable` asks, where the format allows it, for keys that survive compaction without being encoded again.
        """
