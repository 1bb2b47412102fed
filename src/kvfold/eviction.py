"""Which tokens stay. Each class is the recipe part of the same name."""

from kvfold.methods.eviction import (
    H2O,
    AdaKV,
    Expected,
    KeyDiff,
    KVzip,
    Needs,
    Pyramid,
    Scissorhands,
    Scorer,
    SnapKV,
    Streaming,
)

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
