"""How a token is stored. Each class is the recipe part of the same name."""

from kvfold.methods.quant.auto import Auto
from kvfold.methods.quant.base import Format
from kvfold.methods.quant.exact import Exact
from kvfold.methods.quant.f16 import F16
from kvfold.methods.quant.gear import Gear
from kvfold.methods.quant.kivi import Kivi
from kvfold.methods.quant.kvquant import KVQuant
from kvfold.methods.quant.minicache import MiniCache
from kvfold.methods.quant.mixed import Mixed
from kvfold.methods.quant.modifiers import MLA, Rotate, Smooth
from kvfold.methods.quant.palu import Palu
from kvfold.methods.quant.quantized import Q2, Q4, Q8
from kvfold.methods.quant.zipcache import ZipCache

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
