"""How a token is stored. Each class is the recipe part of the same name."""

from kvfold.formats.auto import Auto
from kvfold.formats.base import Format
from kvfold.formats.exact import Exact
from kvfold.formats.f16 import F16
from kvfold.formats.gear import Gear
from kvfold.formats.kivi import Kivi
from kvfold.formats.kvquant import KVQuant
from kvfold.formats.minicache import MiniCache
from kvfold.formats.mixed import Mixed
from kvfold.formats.modifiers import MLA, Rotate, Smooth
from kvfold.formats.palu import Palu
from kvfold.formats.quantized import Q2, Q4, Q8
from kvfold.formats.zipcache import ZipCache

__all__ = [
    "F16",
    "MLA",
    "Q2",
    "Q4",
    "Q8",
    "Auto",
    "Exact",
    "Format",
    "Gear",
    "KVQuant",
    "Kivi",
    "MiniCache",
    "Mixed",
    "Palu",
    "Rotate",
    "Smooth",
    "ZipCache",
]
