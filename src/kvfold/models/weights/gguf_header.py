"""Reads a GGUF file's metadata and table of tensors, and checks them against the file's size. It needs no torch.

`gguf.GGUFReader` takes seconds on a vocabulary. transformers' reader believes every count, and cannot read the later
parts of a split file, or a file on the hub.
"""

import math
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import xxhash
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from kvfold.models.weights.gguf_files import MAGIC, GgufFiles
from kvfold.utils.errors import DamagedError, Error, InputError, UnsupportedModelError, summarize

_VERSIONS = 2, 3
_MOST_HEADER_BYTES = 128 << 20
_MOST_ENTRIES = 1 << 16  # of keys, and of tensors
_MOST_ITEMS = 1 << 22  # in all arrays together
_MOST_AXES = 4
_READ_AT_ONCE = 1 << 20
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""`struct`'s letter for each `GGUFValueType` of a fixed size."""
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    part: str
    offset: int
    """From the start of that part."""
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order."""

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def narrow(self, start: int, count: int) -> "TensorInfo":
        """Return a range of the first axis."""
        skipped = replace(self, shape=(start, *self.shape[1:]))
        return replace(self, offset=self.offset + skipped.nbytes, shape=(count, *self.shape[1:]))


@dataclass(frozen=True)
class GgufHeader:
    """The header of a whole model. That of a split one has the tensors of all parts."""

    files: GgufFiles
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    digests: Mapping[str, tuple[int, str]]
    """By part, the length and the digest of its header."""

    def check_unchanged(self, part: str, file: int) -> None:
        length, digest = self.digests[part]
        if xxhash.xxh3_128_hexdigest(os.pread(file, length, 0)) != digest:
            raise InputError(f"{part} changed after its header was read. Load it again.")

    def floats(self, name: str) -> list[float]:
        """Read a small float32 tensor that holds settings."""
        info = self.tensors[name]
        if info.type != GGMLQuantizationType.F32 or len(info.shape) != 1 or info.nbytes > _READ_AT_ONCE:
            raise DamagedError(f"{info.part} is damaged: {name} is not a short list of float32 numbers.")
        try:
            with self.files.peek(info.part) as file:
                file.seek(info.offset)
                return list(struct.unpack(f"<{info.shape[0]}f", file.read(info.nbytes)))
        except Exception as error:  # the hub client's and its HTTP library's share no narrower base
            raise InputError(f"Cannot read {info.part}: {summarize(error)}.") from error


def read_header(files: GgufFiles) -> GgufHeader:
    """Raises InputError for a file that is cut, damaged or not GGUF, and UnsupportedModelError for an unknown type."""
    parsers = []
    for part in files.parts:
        try:
            with files.peek(part) as file:
                parsers.append(_Parser(file, part).parse())
        except Error:
            raise
        except Exception as error:  # the hub client's and its HTTP library's share no narrower base
            raise InputError(f"Cannot read {part} of the model '{files.name}': {summarize(error)}.") from error
    for index, parser in enumerate(parsers):
        number, count = parser.metadata.get("split.no", 0), parser.metadata.get("split.count") or 1
        if (number, count) != (index, len(parsers)):
            raise InputError(
                f"{parser.part} was written as a part of a model in {count!s:.20} files, and its name does not say "
                "which. Give the parts their own names again, such as model-00001-of-00002.gguf."
            )
    tensors = {name: info for parser in parsers for name, info in parser.tensors.items()}
    if len(tensors) != sum(len(parser.tensors) for parser in parsers):
        raise DamagedError(f"The parts of {files.name} do not belong together: a tensor is in two of them.")
    return GgufHeader(files, parsers[0].metadata, tensors, {parser.part: parser.digest for parser in parsers})


class _Parser:
    def __init__(self, file: IO[bytes], part: str) -> None:
        self._file, self.part, self._size = file, part, file.seek(0, os.SEEK_END)
        file.seek(0)
        self._data, self._position, self._items = b"", 0, 0
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, TensorInfo] = {}

    def parse(self) -> "_Parser":
        self._check_kind()
        tensor_count, key_count = self._unpack("QQ")
        if max(tensor_count, key_count) > _MOST_ENTRIES:
            raise self._damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        for _ in range(key_count):
            (key,) = self._strings(1)
            self.metadata[key] = self._value(key)
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        self.digest = self._position, xxhash.xxh3_128_hexdigest(self._data[: self._position])
        alignment = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        start = end = self._position + -self._position % alignment
        for offset, name, kind, shape in sorted(entries):
            if name in self.tensors or start + offset < end or offset % alignment:
                raise self._damaged(f"the tensor {name:.80} is repeated, misaligned or overlaps another")
            self.tensors[name] = TensorInfo(self.part, start + offset, kind, shape)
            end = start + offset + self.tensors[name].nbytes
        if entries and end > self._size:
            raise self._cut(f"its tensors end at byte {end:,}")
        return self

    def _check_kind(self) -> None:
        self._data = self._file.read(_READ_AT_ONCE)
        if self._data.startswith(b"version https://git-lfs"):
            raise InputError(f"{self.part} is only a Git LFS pointer. Fetch the file itself with git lfs pull.")
        if self._data[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            raise InputError(f"{self.part} is in GGML, the format before GGUF. Download the model as GGUF.")
        if not self._data.startswith(MAGIC):
            found = f"it begins with {self._data[:16]!r}" if self._data else "it is empty"
            raise InputError(f"{self.part} is not a GGUF file: {found}. Download it again.")
        _, version = self._unpack("II")
        if version and not version & 0xFFFF:
            raise InputError(f"{self.part} is big-endian. Use a little-endian file, as most downloads are.")
        if version not in _VERSIONS:
            raise InputError(f"{self.part} is in version {version} of GGUF, and kvfold reads versions 2 and 3.")

    def _tensor_entry(self) -> tuple[int, str, GGMLQuantizationType, tuple[int, ...]]:
        (name,), (axes,) = self._strings(1), self._unpack("I")
        if not 1 <= axes <= _MOST_AXES:
            raise self._damaged(f"the tensor {name:.80} has {axes:,} axes")
        *sizes, kind, offset = self._unpack(f"{axes}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise UnsupportedModelError(
                f"{self.part} holds {name:.80} in ggml's type {kind}, which the gguf package does not know. Use "
                "another file of the model, such as Q4_K_M or Q8_0."
            )
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"the tensor {name:.80} is empty, or its rows are not whole blocks")
        return offset, name, GGMLQuantizationType(kind), tuple(reversed(sizes))

    def _value(self, key: str) -> Any:
        (kind,), count = self._unpack("I"), 1
        if is_array := kind == GGUFValueType.ARRAY:
            kind, count = self._unpack("IQ")
            self._items += count
            if self._items > _MOST_ITEMS:
                raise self._damaged(f"{key:.80} claims {count:,} items")
        if kind != GGUFValueType.STRING and kind not in _SCALARS:
            raise self._damaged(f"{key:.80} has the unknown type {kind}")
        values = self._strings(count) if kind == GGUFValueType.STRING else [*self._unpack(f"{count}{_SCALARS[kind]}")]
        if is_array:
            return values
        # The shortest decimal is what the model's own settings had: 0.6, and not 0.6000000238.
        return float(str(np.float32(values[0]))) if kind == GGUFValueType.FLOAT32 else values[0]

    def _strings(self, count: int) -> list[str]:
        strings, data, position = [], self._data, self._position
        for _ in range(count):
            if (start := position + _LENGTH.size) > len(data):
                data = self._read_to(start)
            if (position := start + _LENGTH.unpack_from(data, position)[0]) > len(data):
                data = self._read_to(position)
            strings.append(data[start:position].decode(errors="replace"))
        self._position = position
        return strings

    def _unpack(self, letters: str) -> tuple[Any, ...]:
        start, self._position = self._position, self._position + struct.calcsize(f"<{letters}")
        return struct.unpack_from(f"<{letters}", self._read_to(self._position), start)

    def _read_to(self, end: int) -> bytes:
        if end > _MOST_HEADER_BYTES:
            raise self._damaged(f"its header claims to be longer than {_MOST_HEADER_BYTES >> 20} MiB")
        if end > len(self._data):
            self._data += self._file.read(max(end - len(self._data), len(self._data) // 2, _READ_AT_ONCE))
        if end > len(self._data):
            raise self._cut("its header goes on")
        return self._data

    def _cut(self, sign: str) -> DamagedError:
        return DamagedError(f"{self.part} is cut short: it has {self._size:,} bytes, and {sign}. Download it again.")

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.part} is damaged: {cause}. Download it again.")
