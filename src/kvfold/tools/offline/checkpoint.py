"""Reads a model's safetensors files without mapping them, so that no weights stay in the process's memory."""

import hashlib
import json
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from kvfold.models.weights.gguf_files import GgufFiles, find_gguf
from kvfold.utils.errors import InputError, summarize

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64, "U8": torch.uint8}
_SAMPLED_BYTES = 256
_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a checkpoint. `file` is an open descriptor."""

    file: int
    offset: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]

    def as_bytes(self) -> "StoredTensor":
        return replace(self, dtype="U8", shape=(self.nbytes,))


@dataclass(frozen=True)
class Weight:
    """A tensor of the model, whose bytes are those of one stored tensor or several, one after another."""

    parts: tuple[StoredTensor, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.parts[0].dtype]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def rows(self, begin: int, end: int) -> "Weight":
        """Return a range of rows of a matrix that is stored in one piece."""
        (whole,), shape, each = self.parts, (end - begin, *self.shape[1:]), self.nbytes // self.shape[0]
        return Weight(
            (StoredTensor(whole.file, whole.offset + begin * each, shape[0] * each, whole.dtype, shape),), shape
        )

    def view(self, data: Tensor) -> Tensor:
        return data[: self.nbytes].view(self.dtype).view(self.shape)


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, *, drops_pages: bool = False) -> None:
        """With `drops_pages`, the data that has been read is evicted from the OS page cache."""
        self.name, self.revision, self.drops_pages, self.bytes_read = name, revision, drops_pages, 0
        self.tensors: dict[str, StoredTensor] = {}
        self.stamps: dict[int, os.stat_result] = {}
        """By descriptor, each file's status when it was opened."""
        self.packed_bytes = 0
        """As in `ModelSource`."""
        if files := find_gguf(name, revision):
            self._open_gguf(files)
            return
        try:
            for path in files_of(name, revision):
                self._open(path)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            cause = summarize(error)
            raise InputError(f"Cannot load the weights of the model '{name}': {cause}.") from None

    def _open(self, path: str) -> None:
        with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
            file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, file)
        self.stamps[file] = os.fstat(file)
        size = int.from_bytes(os.pread(file, 8, 0), "little")
        for name, header in json.loads(os.pread(file, size, 8)).items():
            if name != "__metadata__":
                begin, end = header["data_offsets"]
                self.tensors[name] = StoredTensor(
                    file, 8 + size + begin, end - begin, header["dtype"], tuple(header["shape"])
                )

    def _open_gguf(self, files: GgufFiles) -> None:
        """Its tensors only identify and size the model, which is then loaded whole."""
        from kvfold.models.weights.gguf_source import GgufSource  # the gguf package is slow to import

        source, descriptors = GgufSource(files), {}
        self.packed_bytes = source.packed_bytes
        with source.explaining("weights"):
            for part in files.parts:
                descriptors[part] = file = os.open(files.path(part), os.O_RDONLY)
                weakref.finalize(self, os.close, file)
                self.stamps[file] = os.fstat(file)
        for name, info in source.header.tensors.items():
            file = descriptors[info.part]
            self.tensors[name] = StoredTensor(file, info.offset, info.nbytes, info.type.name, info.shape)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def check_unchanged(self) -> None:
        """Refuses to go on if a file has been written to since it was opened."""
        for file, before in self.stamps.items():
            if ((now := os.fstat(file)).st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise InputError(f"The weights of '{self.name}' were changed while the job ran. Run it on a copy.")

    def sampled_digest(self) -> str:
        """Hash a sample of every tensor. Output files of version 1 identify their model only by this."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            sample = os.pread(
                tensor.file, min(_SAMPLED_BYTES, tensor.nbytes - tensor.nbytes // 2), tensor.offset + tensor.nbytes // 2
            )
            digest.update(json.dumps([name, tensor.dtype, tensor.shape]).encode() + sample)
        return digest.hexdigest()

    def read_into(self, weight: Weight, target: NDArray[np.uint8]) -> None:
        for part in weight.parts:
            left, offset, target = target[: part.nbytes], part.offset, target[part.nbytes :]
            while len(left):
                try:
                    count = os.preadv(part.file, [left.data], offset)
                except OSError as error:
                    raise InputError(f"Cannot read the weights of '{self.name}': {error.strerror}.") from None
                if not count:
                    raise InputError(f"A file of the model '{self.name}' has been cut short.")
                left, offset = left[count:], offset + count
        self.bytes_read += weight.nbytes
        if self.drops_pages:
            self.drop(weight)

    def read(self, weight: Weight) -> Tensor:
        data = torch.empty(weight.nbytes, dtype=torch.uint8)
        self.read_into(weight, data.numpy())
        return weight.view(data)

    def chunks(self, weight: Weight) -> Iterator[Tensor]:
        """Yield the weight's elements in flat chunks. Each chunk overwrites the previous one."""
        step = _CHUNK_ELEMENTS * weight.dtype.itemsize
        buffer = torch.empty(min(step, weight.nbytes), dtype=torch.uint8)
        for part in weight.parts:
            for begin in range(0, part.nbytes, step):
                size = min(step, part.nbytes - begin)
                piece = Weight((replace(part, offset=part.offset + begin, nbytes=size),), (-1,))
                self.read_into(piece, buffer.numpy())
                yield piece.view(buffer)

    def drop(self, weight: Weight) -> None:
        """Evict a weight from the OS page cache."""
        for part in weight.parts if hasattr(os, "posix_fadvise") else ():
            # The system drops only whole folios, which reach 2 MiB.
            begin = part.offset - part.offset % (2 << 20)
            os.posix_fadvise(part.file, begin, part.offset + part.nbytes - begin, os.POSIX_FADV_DONTNEED)

    def take(self, weight: Weight, places: Tensor) -> Tensor:
        """Read the elements at these flat indices."""
        size, data = weight.dtype.itemsize, bytearray()
        begins = np.cumsum([0, *(part.nbytes for part in weight.parts)])
        for place in places.tolist():
            part = int(np.searchsorted(begins, place * size, side="right")) - 1
            data += os.pread(weight.parts[part].file, size, weight.parts[part].offset + place * size - begins[part])
        return torch.frombuffer(data, dtype=weight.dtype)


def files_of(name: str, revision: str | None = None) -> list[str]:
    def find(file: str) -> str | None:
        return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        raise OSError(f"it has no {SAFE_WEIGHTS_NAME}")
    shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    return [find(shard) or os.path.join(name, shard) for shard in shards]
