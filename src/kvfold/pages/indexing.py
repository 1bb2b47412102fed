"""Index arithmetic over many heads at once."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]


def ranges(begins: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """All of `range(begins[i], ends[i])` in a row: for each element, its i and its value."""
    counts = np.maximum(ends - begins, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (begins + counts - counts.cumsum())[owners]


def on_device(indices: Indices | Mask, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(indices).to(device)
