"""Which tokens stay. Each class is the recipe part of the same name."""

from kvfold.eviction.allocators import AdaKV, Pyramid
from kvfold.eviction.base import Needs, Scorer
from kvfold.eviction.expected import Expected
from kvfold.eviction.h2o import H2O
from kvfold.eviction.keydiff import KeyDiff
from kvfold.eviction.kvzip import KVzip
from kvfold.eviction.scissorhands import Scissorhands
from kvfold.eviction.snapkv import SnapKV
from kvfold.eviction.streaming import Streaming

__all__ = [
    "H2O",
    "AdaKV",
    "Expected",
    "KVzip",
    "KeyDiff",
    "Needs",
    "Pyramid",
    "Scissorhands",
    "Scorer",
    "SnapKV",
    "Streaming",
]
