"""Reads a checkpoint's tensors one at a time, into memory of their own.

transformers maps the files. Their pages then count as resident beside any converted copy, and a model that still
points into them changes, or crashes, when a file is overwritten.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from kvfold.models.narrow import HALVES


@dataclass(frozen=True)
class LazyTensor:
    """Stands in for a safetensors slice, which transformers loads by `tensor[...].to(device, dtype)`."""

    file: int
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    stays_narrow: bool = False
    """Whether it keeps its 16 bits where float32 is asked for."""

    def __getitem__(self, everything: Any) -> Self:
        assert everything is Ellipsis
        return self

    @property
    def is_half_matrix(self) -> bool:
        return self.dtype in HALVES and len(self.shape) == 2

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        left, offset = tensor.view(-1).view(torch.uint8).numpy(), self.offset
        while len(left):
            if not (count := os.preadv(self.file, [left.data], offset)):
                raise OSError("a file was cut short while it was being read")
            left, offset = left[count:], offset + count
        return tensor.to(device, None if self.stays_narrow and dtype == torch.float32 else dtype)


@contextlib.contextmanager
def open_tensors(name: str) -> Iterator[dict[str, LazyTensor]]:
    """Yield the tensors of a folder or a hub id by their names in the checkpoint."""
    with contextlib.ExitStack() as files:
        tensors = {}
        for path in _paths_of(name):
            with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
                file = files.enter_context(open(path, "rb"))
            size = int.from_bytes(file.read(8), "little")
            for key, entry in json.loads(file.read(size)).items():
                if key != "__metadata__":
                    offset, dtype = 8 + size + entry["data_offsets"][0], str_to_torch_dtype[entry["dtype"]]
                    tensors[key] = LazyTensor(file.fileno(), offset, dtype, torch.Size(entry["shape"]))
        yield tensors


def _paths_of(name: str) -> list[str]:
    if single := cached_file(name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        return [single]
    if index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
        return list(get_checkpoint_shard_files(name, index)[0])
    raise OSError(f"it has no {SAFE_WEIGHTS_NAME}, and kvfold reads no pickled weights")
