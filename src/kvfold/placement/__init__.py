"""Where tokens live. Each class is the recipe part of the same name."""

from kvfold.placement.offload import Offload
from kvfold.placement.recall import Recall

__all__ = ["Offload", "Recall"]
