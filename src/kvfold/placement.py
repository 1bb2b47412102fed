"""Where tokens live. Each class is the recipe part of the same name."""

from kvfold.methods.offload import Offload, Recall

__all__ = ["Offload", "Recall"]
