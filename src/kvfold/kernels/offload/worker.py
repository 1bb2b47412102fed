"""The process that stands in for a computational SSD: it owns one directory's files, and attends to their pages.

It loads NumPy and the native kernel, and not torch. It ends when the cache's end of the socket is closed.
"""

import contextlib
import math
import socket
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from kvfold.kernels import _native
from kvfold.kernels.descriptors import offloaded_slab
from kvfold.kernels.offload.wire import BEAT_SECONDS, Arrays, Link, resized
from kvfold.paging.layout import PageFormat
from kvfold.paging.spill_file import CheckedFile
from kvfold.utils.errors import SpillError

_BUFFER_BYTES = 8 << 20


class Shard:
    """Each public method answers the message of its name."""

    def __init__(self, directory: Path, kernel: str) -> None:
        self._kernel = kernel if kernel in _native.kernel_names() else _native.kernel_names()[0]
        self._directory = directory
        self._files: dict[int, CheckedFile] = {}
        self._tables: dict[tuple[int, str], Any] = defaultdict(lambda: np.empty((0, 0), np.int32))
        self._metadata: dict[int, tuple[_native.AttentionMetadata, int]] = {}
        self._buffer = np.empty(_BUFFER_BYTES, np.uint8)

    def write(self, arrays: Arrays, file: int, shape: list[int]) -> Arrays:
        if file not in self._files:
            self._files[file] = CheckedFile(self._directory, *shape)
        self._files[file].write(arrays["offsets"], arrays["rows"])
        return {}

    def read(self, arrays: Arrays, file: int, size: int) -> Arrays:
        return {"rows": self._files[file].read(arrays["offsets"], size)}

    def attend(self, arrays: Arrays, group: int, metadata: dict[str, Any] | None, **call: Any) -> Arrays:
        if metadata:
            self._metadata.pop(group, None)
            self._metadata[group] = self._build_metadata(arrays, group, **metadata), metadata["widths"][1]
        for file in self._files.values():
            file.check()
        native, value_dim = self._metadata[group]
        queries = arrays["queries"]
        rows, heads, tokens, _ = queries.shape
        keys, values = (
            np.broadcast_to(np.zeros(head_dim, np.float32), (rows, call["kv_heads"], call["tokens"], head_dim))
            for head_dim in (queries.shape[-1], value_dim)
        )
        output = np.zeros((rows, tokens, heads, value_dim), np.float32)
        log_sum_exp = np.full((rows, tokens, heads), -math.inf, np.float32)
        options = {name: call[name] for name in ("scale", "softcap", "threads")}
        native.run(
            call["layer"], queries, keys, values, sink_logits=None, output=output, log_sum_exp=log_sum_exp, **options
        )
        return {"output": output, "log_sum_exp": log_sum_exp}

    def _build_metadata(self, arrays: Arrays, group: int, **metadata: Any) -> _native.AttentionMetadata:
        sides = []
        for side, shape, width in zip(("keys", "values"), metadata["shapes"], metadata["widths"], strict=True):
            table = self._tables[group, side] = resized(self._tables[group, side], *shape)
            cells, pages = arrays[f"{side} changes"]
            table.flat[cells] = pages
            sides.append(_native.PageSpans(pages=table.reshape(-1), spans=arrays[f"{side} spans"], width=width))
        layers, kv_heads, window = metadata["counts"]
        return _native.AttentionMetadata(
            kernel=self._kernel,
            slabs=[self._describe(*slab) if slab else None for slab in metadata["slabs"]],
            keys=sides[0],
            values=sides[1],
            sequences=arrays["sequences"],
            layers=layers,
            kv_heads=kv_heads,
            window=window,
            first_visible=arrays.get("first_visible"),
            fetch_buffer=self._buffer,
            stored_only=True,
        )

    def _describe(
        self, page: list[Any], count: int, file: int | None, block_bytes: int, by_token: bool
    ) -> _native.Slab:
        return offloaded_slab(
            PageFormat(*page), count, None if file is None else self._files.get(file), block_bytes, by_token
        )


def serve(descriptor: int, directory: str, kernel: str) -> None:
    link, shard = Link(socket.socket(fileno=descriptor)), Shard(Path(directory), kernel)
    busy, sending = threading.Event(), threading.Lock()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while busy.wait():
                time.sleep(BEAT_SECONDS)
                with sending:
                    if busy.is_set():
                        link.send({}, {})

    threading.Thread(target=beat, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            fields, arrays = link.receive()
            busy.set()
            reply = {"answers": fields.pop("number")}
            try:
                arrays = getattr(shard, fields.pop("do"))(arrays, **fields)
            except (SpillError, _native.ReadError) as error:
                reply["error"], arrays = str(error), {}
            with sending:
                busy.clear()
                link.send(reply, arrays)
