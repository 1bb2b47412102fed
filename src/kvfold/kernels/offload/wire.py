"""Messages between a cache and its workers: JSON and plain arrays, over a private pair of sockets."""

import json
import math
import socket
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Message = tuple[dict[str, Any], Arrays]

BEAT_SECONDS = 0.5
"""How often a busy worker shows that it is alive."""

_SIZES = struct.Struct("<QQ")  # of the JSON and of the arrays


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = bytearray()  # kept, so that an interrupted wait loses nothing
        self.bytes_moved = 0

    def send(self, fields: dict[str, Any], arrays: Arrays) -> None:
        shapes = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
        header, body = json.dumps([fields, shapes]).encode(), b"".join(array.tobytes() for array in arrays.values())
        rest = memoryview(_SIZES.pack(len(header), len(body)) + header + body)
        self.bytes_moved += len(rest)
        while rest:  # not sendall(), whose time limit is for the whole
            rest = rest[self._connection.send(rest, getattr(socket, "MSG_NOSIGNAL", 0)) :]

    def receive(self) -> Message:
        """Raises `EOFError` once the other end is gone."""
        self._fill(_SIZES.size)
        header, body = _SIZES.unpack_from(self._received)
        offset = _SIZES.size + header
        self._fill(offset + body)
        message, self._received = self._received, self._received[offset + body :]
        self.bytes_moved += offset + body
        fields, shapes = json.loads(message[_SIZES.size : offset])
        arrays = {}
        for name, (dtype, shape) in shapes.items():
            arrays[name] = np.frombuffer(message, dtype, math.prod(shape), offset).reshape(shape).copy()
            offset += arrays[name].nbytes
        return fields, arrays

    def _fill(self, size: int) -> None:
        while len(self._received) < size:
            part = self._connection.recv(min(max(size - len(self._received), 1 << 16), 1 << 20))
            if not part:
                raise EOFError
            self._received += part


def resized(table: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    """Crop or pad a page table to this shape. Both ends do so before they apply the table's changes."""
    new = np.full((rows, columns), -1, np.int32)
    common = table[:rows, :columns]
    new[: common.shape[0], : common.shape[1]] = common
    return new
