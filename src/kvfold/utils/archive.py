"""All that kvfold stores is a safetensors file with a version and checksums. See docs/reference/formats.md.

The safetensors library reads these files. It is not used here because it cannot write a file piece by piece, and maps
what it reads, so that a file which shrinks meanwhile would end the process.
"""

import io
import json
import math
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvfold.utils.errors import DamagedError, InputError

VERSION = 3
"""The newest format version that can be read. Each kind of file is written at the version that last changed it."""
MAX_HEADER_BYTES = 16 << 20

_DTYPES: dict[str, np.dtype[Any]] = {
    "U8": np.dtype("u1"),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPENING = b'{"__metadata__":{"checksum":"'
_DIGITS = 16
_MOST_AXES = 8

Array = NDArray[Any]


@dataclass(frozen=True)
class DeferredArray:
    """An array that is computed only when it is written, so that a file can be larger than memory."""

    shape: tuple[int, ...]
    make: Callable[[], Array]
    dtype: np.dtype[Any] = _DTYPES["U8"]


Tensors = Mapping[str, Array | DeferredArray]


def write(
    file: BinaryIO, kind: str, about: Mapping[str, object], tensors: Tensors, version: int = 1, alignment: int = 8
) -> None:
    """Write an archive to a seekable file. `about` is JSON metadata, and `kind` says what the file holds."""
    places, end = {}, 0
    for name, tensor in tensors.items():
        begin, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        places[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (begin, end)}

    def header(checksums: str) -> bytes:
        fields = {"format": "kvfold", "version": str(version), "kind": kind, "about": json.dumps(about)}
        metadata = {"checksum": "0" * _DIGITS, **fields, "checksums": checksums}
        rest = json.dumps({"__metadata__": metadata, **places}, separators=(",", ":")).encode()[
            len(_OPENING) + _DIGITS :
        ]
        rest += b" " * (-(8 + len(_OPENING) + _DIGITS + len(rest)) % alignment)
        text = _OPENING + xxhash.xxh3_64_hexdigest(rest).encode() + rest
        return len(text).to_bytes(8, "little") + text

    file.write(header("0" * _DIGITS * len(tensors)))
    checksums = []
    for tensor in tensors.values():
        array = np.ascontiguousarray(tensor.make() if isinstance(tensor, DeferredArray) else tensor)
        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
        data = array.reshape(-1).view(np.uint8).data
        checksums.append(xxhash.xxh3_64_hexdigest(data))
        file.write(data)
    file.seek(0)
    file.write(header("".join(checksums)))


def to_bytes(kind: str, about: Mapping[str, object], tensors: Tensors, version: int = 1) -> bytes:
    write(buffer := io.BytesIO(), kind, about, tensors, version)
    return buffer.getvalue()


class Archive:
    """A file being read. Sizes are checked before anything is allocated, and checksums as each tensor is read."""

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], Array]) -> None:
        """`fetch(offset, count)` returns bytes, fewer if the data has shrunk. Raises DamagedError for a bad header."""
        self.name, self.size, self._fetch, self._is_verified = name, size, fetch, False
        length = int.from_bytes(self._bytes(0, 8).tobytes(), "little") if size >= 8 else 0
        if not len(_OPENING) < length <= min(size - 8, MAX_HEADER_BYTES):
            raise DamagedError(f"{name} is not a kvfold file, or is cut short.")
        text = self._bytes(8, length).tobytes()
        try:
            self._places = json.loads(text)
            metadata = self._places.pop("__metadata__")
            version = int(metadata["version"]) if metadata["format"] == "kvfold" else 0
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            version = 0
        if version < 1:
            raise DamagedError(f"{name} is not a kvfold file, or its header is damaged.")
        if version > VERSION:
            raise InputError(
                f"{name} was made by a newer kvfold: its format has version {version}, and this kvfold reads up to "
                f"{VERSION}. Upgrade kvfold."
            )
        self.version = version
        checksum = xxhash.xxh3_64_hexdigest(text[len(_OPENING) + _DIGITS :])
        self.require(text.startswith(_OPENING + checksum.encode()), "its header does not match its checksum")
        try:
            self.kind, self.about, checksums = metadata["kind"], json.loads(metadata["about"]), metadata["checksums"]
            self.require(isinstance(self.about, dict) and isinstance(checksums, str), "its header is malformed")
            self._layout = self._checked_layout(8 + length, checksums)
        except (KeyError, TypeError, RecursionError, json.JSONDecodeError):
            raise self.damaged("its header is malformed") from None

    def _checked_layout(self, start: int, checksums: str) -> dict[str, tuple[int, int, str]]:
        layout, end = {}, 0
        for index, (name, place) in enumerate(self._places.items()):
            shape = place["shape"]
            if len(shape) > _MOST_AXES or not all(type(axis) is int and 0 <= axis < 1 << 40 for axis in shape):
                raise self.damaged("a tensor's shape is out of range")
            size = math.prod(shape) * _DTYPES[place["dtype"]].itemsize
            if place["data_offsets"] != [end, end + size]:
                raise self.damaged("its tensors do not follow each other")
            layout[name] = start + end, size, checksums[_DIGITS * index : _DIGITS * (index + 1)]
            end += size
        self.require(start + end == self.size, f"it has {self.size:,} bytes, which is not what its header says")
        return layout

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> Self:
        whole = np.frombuffer(data, np.uint8)
        return cls(name, len(data), lambda offset, count: whole[offset : offset + count])

    @classmethod
    def of_path(cls, path: Path) -> Self:
        """Reopen the file for each read, as thousands may be in use. A file that is replaced fails its checksums."""

        def fetch(offset: int, count: int) -> Array:
            return np.fromfile(path, np.uint8, count, offset=offset)

        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DamagedError(f"{path} is not a file.")
        return cls(str(path), status.st_size, fetch)

    def damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.name} is damaged: {cause}.")

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise self.damaged(otherwise)

    def _bytes(self, offset: int, count: int) -> Array:
        data = self._fetch(offset, count)
        self.require(len(data) == count, "it is cut short")
        return data

    def _checked(self, name: str) -> Array:
        offset, size, checksum = self._layout[name]
        data = self._bytes(offset, size)
        if not self._is_verified and xxhash.xxh3_64_hexdigest(data.data) != checksum:
            raise self.damaged(f"{name} does not match its checksum")
        return data

    def verify(self, *, is_in_memory: bool = False) -> None:
        """Check every tensor's checksum. Data that `is_in_memory` cannot change, so later reads skip the check."""
        for name in self._layout:
            self._checked(name)
        self._is_verified = is_in_memory

    def __contains__(self, name: str) -> bool:
        return name in self._layout

    def read(self, name: str, shape: tuple[int | None, ...], dtype: str = "U8") -> Array:
        """Return a tensor, which may be read-only. Raises unless it has this `shape`, where None is any length."""
        place = self._places.get(name)
        stored_shape = tuple(place["shape"]) if place and place["dtype"] == dtype else None
        if stored_shape != shape and (
            stored_shape is None
            or len(stored_shape) != len(shape)
            or any(wanted not in (None, axis) for wanted, axis in zip(shape, stored_shape, strict=True))
        ):
            raise self.damaged(f"{name} is missing, or has the wrong shape")
        return self._checked(name).view(_DTYPES[dtype]).reshape(place["shape"])

    @property
    def names(self) -> list[str]:
        return list(self._layout)

    def read_any(self, name: str, dtype: str) -> Array:
        """Return a tensor without checking its shape."""
        return self.read(name, (None,) * len(self._places[name]["shape"]), dtype)

    def field(self, name: str, kind: type[Any], least: int = 0, most: int = 1 << 62) -> Any:
        """Return a field of `about`. Raises DamagedError if it has another type, or is an integer out of bounds."""
        value = self.about.get(name)
        self.require(type(value) is kind and (kind is not int or least <= value <= most), f"its {name} is out of range")
        return value
