"""Stand-ins for torch, NumPy and the modules that need them. Each is imported when a method first uses it.

Importing torch takes seconds, which parsing a recipe and `kvfold plan` must not pay. So a method's file takes these
modules from here, and imports the types of its annotations under `TYPE_CHECKING`.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "backend",
    "codec",
    "functional",
    "indexing",
    "module_overrides",
    "narrow",
    "np",
    "programs",
    "quantized",
    "torch",
]

_import_module = functools.cache(importlib.import_module)


class _LazyModule:
    """Unlike `importlib.util.LazyLoader`, it is safe in threads and leaves `sys.modules` alone."""

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(_import_module(self._module_name), attribute)


if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch.nn import functional

    from kvfold.kernels import backend
    from kvfold.models import module_overrides
    from kvfold.models.weights import narrow, quantized
    from kvfold.paging import codec, indexing, programs
else:
    np = _LazyModule("numpy")
    torch = _LazyModule("torch")
    functional = _LazyModule("torch.nn.functional")
    backend = _LazyModule("kvfold.kernels.backend")
    module_overrides = _LazyModule("kvfold.models.module_overrides")
    narrow = _LazyModule("kvfold.models.weights.narrow")
    quantized = _LazyModule("kvfold.models.weights.quantized")
    codec = _LazyModule("kvfold.paging.codec")
    indexing = _LazyModule("kvfold.paging.indexing")
    programs = _LazyModule("kvfold.paging.programs")
