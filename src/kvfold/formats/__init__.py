"""How a token is stored. Each class is the recipe part of the same name."""

from kvfold.formats.base import Format
from kvfold.formats.exact import Exact
from kvfold.formats.kivi import Kivi
from kvfold.formats.quantized import Q2, Q4, Q8

__all__ = ["Q2", "Q4", "Q8", "Exact", "Format", "Kivi"]
