"""The output file, which is also the record of what a job has done. See docs/reference/formats.md. No torch."""

import contextlib
import datetime
import fcntl
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from kvfold.tools.offline.requests import BatchRequest
from kvfold.tools.offline.row_ids import PREFIX, JobIdentity, RowId, request_digest
from kvfold.utils.errors import InputError
from kvfold.utils.paths import replacing

_OPENING = f'{{"id": "{PREFIX}'.encode()
_SYNC_SECONDS = 2.0

NO_MEMORY, SERVER_ERROR = "insufficient_memory", "server_error"
"""The codes of errors that are not the request's fault, so that the next run tries it again."""


def _day_answered(row: dict[str, Any]) -> datetime.date | None:
    """Return the day on which a row was written. Version 1 pinned no date, so its chat template used that day."""
    try:
        return datetime.date.fromtimestamp(row["response"]["body"]["created"])
    except (KeyError, TypeError, ValueError, OverflowError, OSError):
        return None


class Results:
    """A job's output file, locked and read. Nothing in it changes before `begin`, and then rows are only appended.

    `identify` is called only when the identity is needed, since it may read the whole checkpoint. `date` is for the
    chat template, and by default that of the existing rows, or today.
    """

    def __init__(
        self,
        path: Path,
        identify: Callable[[], JobIdentity],
        requests: list[BatchRequest],
        *,
        date: datetime.date | None = None,
        is_dry: bool = False,
    ) -> None:
        self._path, self.identity, self._date = path, functools.cache(identify), date
        self._file: BinaryIO | None = None
        self._synced, self._is_new = time.monotonic(), False
        self.answered = self.failed = 0
        self._missing = {request_digest(request): request for request in requests}
        self._stale, self._whole = set[int](), 0
        self._first_answered: datetime.date | None = None
        try:
            if not is_dry or path.exists():
                self._open("rb" if is_dry else "a+b")
                self._stale, self._whole = self._read()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._unwritable(error) from None
            raise
        self.date = self._date or self._first_answered or datetime.date.today()

    @property
    def missing(self) -> list[BatchRequest]:
        return list(self._missing.values())

    def _open(self, mode: str) -> None:
        if (existed := self._path.exists()) and not self._path.is_file():
            raise InputError(f"Cannot write {self._path}: it is not a file, so a job could not resume from it.")
        file: Any = self._path.open(mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The job that held the lock may have replaced or removed the file since it was opened.
            is_locked = os.path.samestat(os.fstat(file.fileno()), self._path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_locked = False
        if not is_locked:
            file.close()
            raise InputError(f"Another job is writing {self._path}. Wait for it, or name another output.")
        self.close()
        self._file, self._is_new = file, not existed

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        assert self._file is not None
        self._file.seek(0)
        return enumerate(self._file, 1)

    def _read(self) -> tuple[set[int], int]:
        """Mark answered requests. Returns the lines of errors to retry, and the file's size without a cut-off row."""
        stale, whole, end = dict[int, object](), 0, 0
        checked = set[tuple[int, str]]()
        for number, line in self._lines():
            end += len(line.rstrip(b"\0"))  # a power cut can leave zeros
            text = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\0")
            try:
                row = json.loads(text) if text.strip() else None
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                    break
                raise self._foreign(f"line {number} is not a row of results") from None
            if not text.strip():
                whole = end if text else whole
                continue
            if not isinstance(row, dict) or not (row_id := RowId.parse(row.get("id"))):
                raise self._foreign(f"line {number} was not written by kvfold batch")
            if (row_id.version, row_id.job) not in checked:
                checked.add((row_id.version, row_id.job))
                self._check_job(row_id)
            self._first_answered = self._first_answered or _day_answered(row)
            error = row.get("error")
            is_retried = isinstance(error, dict) and error.get("code") in (NO_MEMORY, SERVER_ERROR)
            if row_id.request in self._missing and not is_retried:
                del self._missing[row_id.request]
                self._count(row)
            elif error:
                stale[number] = row.get("custom_id")
            else:
                raise self._foreign(f"line {number} answers a request that this input does not have, or has otherwise")
            whole = end
        if stale and not self.answered + self.failed:
            # Every request has failed, and only their names can say that it was this job.
            names = {str(custom_id) for custom_id in stale.values() if custom_id is not None}
            if not names or not names <= {request.custom_id for request in self._missing.values()}:
                raise self._foreign("none of its rows is for this input")
        return set(stale), whole

    def _check_job(self, row_id: RowId) -> None:
        if reason := self.identity().mismatch(row_id):
            raise self._foreign(reason)
        self._date = self._date or row_id.date
        if row_id.date not in (None, self._date):
            raise self._foreign(f"it was begun with the date {row_id.date}, so pass no other to go on with it")

    def begin(self) -> None:
        """Drops a row that was cut off, and the errors that will be tried again."""
        try:
            self._mend(self._stale, self._whole)
        except OSError as error:
            raise self._unwritable(error) from None

    def _mend(self, stale: set[int], whole: int) -> None:
        assert self._file is not None
        if os.fstat(self._file.fileno()).st_size != whole:
            self._file.truncate(whole)
        if whole and os.pread(self._file.fileno(), 1, whole - 1) != b"\n":
            self._append(b"\n")
        if stale:
            mode = self._path.stat().st_mode
            with replacing(self._path) as mended:
                os.fchmod(mended.fileno(), mode)
                mended.writelines(line for number, line in self._lines() if number not in stale)
            self._open("a+b")

    def _foreign(self, reason: str) -> InputError:
        return InputError(
            f"{self._path} is not this job's output: {reason}. To start over, name another output or remove it."
        )

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"Cannot write {self._path}: {error.strerror}. The same command will go on from its last row."
        )

    def answer(self, request: BatchRequest, body: dict[str, Any]) -> None:
        self._write(request, {"status_code": 200, "request_id": body["id"], "body": body}, None)

    def fail(self, request: BatchRequest, code: str, message: str) -> None:
        self._write(request, None, {"code": code, "message": f"Line {request.line}: {message}", "line": request.line})

    def _write(self, request: BatchRequest, response: object, error: object) -> None:
        row_id = self.identity().row_id(self.date, request)
        row = {"id": row_id, "custom_id": request.custom_id, "response": response, "error": error}
        try:
            self._append(f"{json.dumps(row)}\n".encode())
        except OSError as failure:
            raise self._unwritable(failure) from None
        self._missing.pop(request_digest(request), None)
        self._count(row)

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        while data:
            data = data[os.write(self._file.fileno(), data) :]
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def _count(self, row: dict[str, Any]) -> None:
        self.failed += bool(row.get("error"))
        self.answered += not row.get("error")

    def close(self) -> None:
        if self._file:
            if self._is_new and not os.fstat(self._file.fileno()).st_size:
                with contextlib.suppress(OSError):  # a job that wrote nothing leaves nothing
                    self._path.resolve().unlink()
            self._file.close()
            self._file = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
