"""The cache's end of `offload(near=true)`: it starts the workers, sends them queries, and merges their answers."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.kernels.backend import Attend
from kvfold.kernels.choice import available_backends
from kvfold.kernels.offload.wire import Arrays, Link, resized
from kvfold.kernels.reference import merge
from kvfold.paging.indexing import Indices
from kvfold.paging.metadata import AttentionMetadata
from kvfold.paging.offload_segment import OffloadedSlab
from kvfold.paging.slab import Slab
from kvfold.paging.spill_file import check_process
from kvfold.utils.errors import RecipeError, SpillError

SILENCE_SECONDS = 20.0

# With this process's import path, and not the working directory.
_PROGRAM = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); "
    "from kvfold.kernels.offload.worker import serve; serve(*rest)"
)


def check_workers() -> None:
    if len(available_backends(torch.device("cpu"))) == 1:
        raise RecipeError("offload(near=true) needs kvfold's native kernel, which is not built. Leave out near.")


class Worker:
    def __init__(self, directory: Path, kernel: str) -> None:
        self._directory, self._owner = directory, os.getpid()
        self._asked, self._failure = 0, ""
        self._sent_tables: dict[int, tuple[object, list[Indices]]] = {}
        ours, theirs = socket.socketpair()
        settings = json.dumps([[str(entry) for entry in sys.path], theirs.fileno(), str(directory), kernel])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, settings],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the user's program
                env={**os.environ, "OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"},
            )
        except OSError as error:
            ours.close()
            raise SpillError(f"Cannot start the worker for {directory}: {error.strerror}.") from None
        finally:
            theirs.close()
        ours.settimeout(SILENCE_SECONDS)
        self.link = Link(ours)
        self._stop = weakref.finalize(self, _stop, self.process, ours, self._owner)

    def check(self) -> None:
        check_process(self._owner)
        if self._failure:
            raise SpillError(
                f"The worker for {self._directory} {self._failure}, and its part of the cache is lost. "
                "Call reset(), or use a new cache."
            )

    def _fail(self, error: BaseException) -> None:
        self._failure = "has stopped answering" if isinstance(error, TimeoutError) else "has died"
        self._stop()
        if isinstance(error, OSError | EOFError):
            self.check()

    def ask(self, do: str, arrays: Arrays, **fields: object) -> None:
        self.check()
        self._asked += 1
        try:
            self.link.send({"do": do, "number": self._asked, **fields}, arrays)
        except BaseException as error:  # half a message cannot be taken back
            self._fail(error)
            raise

    def answer(self) -> Arrays:
        """Wait for the answer to the last request. Answers to requests that were interrupted are skipped."""
        fields: dict[str, Any] = {}
        while fields.get("answers") != self._asked:
            try:
                fields, arrays = self.link.receive()
            except (OSError, EOFError) as error:
                self._fail(error)
        if "error" in fields:
            raise SpillError(fields["error"])
        return arrays

    def ask_to_attend(
        self, metadata: AttentionMetadata, step: object, group: int, queries: NDArray[Any], **call: object
    ) -> None:
        """Send a layer's queries. The worker remembers the page tables, and is sent only their changes."""
        known_step, known = self._sent_tables.get(group, (None, [np.empty((0, 0), np.int32)] * 2))
        arrays, update = {"queries": queries}, None
        if known_step is not step:
            sides = {"keys": metadata.keys, "values": metadata.values}
            tables = [spans.pages.reshape(len(spans.spans), -1).copy() for spans in sides.values()]
            for (name, spans), old, new in zip(sides.items(), known, tables, strict=True):
                cells = np.flatnonzero(resized(old, *new.shape) != new)
                arrays[f"{name} changes"] = np.stack([cells, new.flat[cells]]).astype(np.int32)
                arrays[f"{name} spans"] = spans.spans
            arrays["sequences"] = metadata.sequences
            if metadata.first_visible is not None:
                arrays["first_visible"] = metadata.first_visible
            update = {
                "shapes": [table.shape for table in tables],
                "widths": [spans.width for spans in sides.values()],
                "counts": [metadata.layers, metadata.kv_heads, metadata.window],
                "slabs": [slab and self._describe(slab) for slab in metadata.keys.pool.slabs],
            }
            known = tables
        self.ask("attend", arrays, group=group, metadata=update, kv_heads=metadata.kv_heads, **call)
        self._sent_tables[group] = step, known

    def _describe(self, slab: Slab | OffloadedSlab) -> list[object]:
        page = dataclasses.astuple(slab.page), len(slab.references)
        if isinstance(slab, OffloadedSlab) and isinstance(slab.backing, WorkerFile) and slab.backing.worker is self:
            return [*page, slab.backing.number, slab.block.nbytes, slab.block.by_token]
        return [*page, None, 0, False]


def _stop(process: subprocess.Popen[bytes], connection: socket.socket, owner: int) -> None:
    connection.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


@dataclasses.dataclass
class WorkerFile:
    """A backing that only a worker opens."""

    worker: Worker
    number: int
    shape: tuple[int, int, int]
    """The arguments of its `CheckedFile`."""
    lock: threading.Lock
    place: str = "worker"

    def _exchange(self, do: str, arrays: Arrays, **fields: object) -> Arrays:
        with self.lock:
            self.worker.ask(do, arrays, file=self.number, **fields)
            return self.worker.answer()

    def read(self, offsets: Indices, size: int) -> NDArray[np.uint8]:
        return self._exchange("read", {"offsets": offsets}, size=size)["rows"]

    def write(self, offsets: Indices, rows: NDArray[np.uint8]) -> None:
        self._exchange("write", {"offsets": offsets, "rows": rows}, shape=self.shape)

    def check(self) -> None:
        self.worker.check()


class WorkerPool:
    """A worker for each directory, started when it gets its first page. Forks in other threads take turns."""

    def __init__(self, directories: list[Path], kernel: str) -> None:
        self._directories, self._kernel = directories, kernel
        self.workers: dict[int, Worker] = {}
        self._files, self._lock = 0, threading.Lock()

    def open(self, shard: int, count: int, block_bytes: int, records: int) -> WorkerFile:
        if shard not in self.workers:
            self.workers = {**self.workers, shard: Worker(self._directories[shard], self._kernel)}
        self._files += 1
        return WorkerFile(self.workers[shard], self._files, (count, block_bytes, records), self._lock)

    def join(self, attend_locally: Attend, metadata: AttentionMetadata, group: int) -> Attend:
        """Return attention that merges the result of `attend_locally` with the workers' results."""
        workers, step = list(self.workers.values()), object()

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
            call = {"layer": layer, "tokens": keys.shape[2], "threads": max(1, torch.get_num_threads() // len(workers))}
            factors = {"scale": options["scale"], "softcap": options.get("softcap", 0.0)}
            sent = queries.float().cpu().numpy()
            with self._lock:
                for worker in workers:
                    worker.ask_to_attend(metadata, step, group, sent, **call, **factors)
                result = attend_locally(layer, queries, keys, values, **options)
                answers = [worker.answer() for worker in workers]
            for answer in answers:
                output, log_sum_exp = (
                    torch.from_numpy(answer[name]).to(queries.device) for name in ("output", "log_sum_exp")
                )
                result = merge(result, (output, log_sum_exp))
            return result

        return attend if workers else attend_locally
