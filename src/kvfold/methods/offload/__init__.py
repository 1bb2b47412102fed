"""Where tokens live. Each class is the recipe part of the same name."""

from kvfold.methods.offload.offload import Offload
from kvfold.methods.offload.recall import Recall

__all__ = ["Offload", "Recall"]
