"""Where tokens live. Importing a method's class here registers its name for recipes."""

from kvfold.methods.offload.lossless import Lossless
from kvfold.methods.offload.offload import Offload
from kvfold.methods.offload.recall import Recall

__all__ = ["Lossless", "Offload", "Recall"]
