"""Measures transformers' own caches."""

import transformers
from torch import Tensor


def stock_cache_bytes(cache: transformers.Cache) -> int:
    """The bytes of every tensor that the layers hold, with the parts of quantised ones."""
    return sum(_bytes(vars(layer)) for layer in cache.layers)


def _bytes(held: object) -> int:
    if type(held) is Tensor:
        return held.nbytes
    if isinstance(held, Tensor):
        return _bytes(vars(held))
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return sum(map(_bytes, held)) if isinstance(held, list | tuple) else 0
