"""The disk tier: a file for each entry, and an index that can be rebuilt from them. Processes may share it.

Readers take no lock and write nothing. Where they cannot use the index, they look for the files themselves.
Writers take turns, and keep this order, so that a kill at any point leaves no file uncounted:
delete the evicted files, list the new entries as not ready, write and rename their files, mark them ready.
"""

import contextlib
import errno
import fcntl
import os
import re
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from kvfold.cache.store.index import Entry, Hints, Index
from kvfold.cache.store.tier import Tier, TierError
from kvfold.utils.archive import Archive
from kvfold.utils.errors import InputError

FOLDER = "kvfold-v1"
DEFAULT_CAP = 10 << 30
LOCK_SECONDS = 10.0

_ENTRY_NAME = re.compile(r"([0-9a-f]{64})\.(safetensors|part)")
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT
_INDEX_BYTES_AN_ENTRY = 512  # with its label, more than a row can add on average
_INDEX_SLACK_BYTES = 16 << 10

T = TypeVar("T")


class DiskTier(Tier):
    name = "disk"

    def __init__(self, directory: Path, cap: int | None) -> None:
        """If `cap` is None, the directory keeps the cap that it has."""
        if {"redis:", "rediss:", "unix:"} & set(directory.parts):
            raise InputError("A store's directory is needed here, not a URL. Redis goes in redis=, or --redis.")
        self.directory, self.where, self._new_cap = directory, str(directory), cap
        self._root = directory / FOLDER
        self._index_path = self._root / "index.sqlite"
        self._connection: tuple[Index, int] | None = None
        self._prepared: Index | None = None
        self._connecting = threading.RLock()

    def path(self, key: bytes, suffix: str = "safetensors") -> Path:
        return self._root / key[:1].hex() / f"{key.hex()}.{suffix}"

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn whatever fails into a `TierError`. An index that is damaged is deleted, and rebuilt next time."""
        try:
            yield
        except OSError as error:
            failure = TierError("it is not a directory" if isinstance(error, FileExistsError) else error.strerror)
            failure.is_passing = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
            failure.is_refusal = True
            raise failure from None
        except sqlite3.Error as error:
            if _code(error) in _DAMAGE:
                self._discard_index()
            elif _code(error) == sqlite3.SQLITE_READONLY:
                self._connection = None  # which would stay read-only after the permissions have changed
            failure = TierError(str(error))
            failure.is_refusal = _code(error) != sqlite3.SQLITE_BUSY
            raise failure from None

    @contextlib.contextmanager
    def index(self) -> Iterator[Index]:
        """Give the index to a writer. The directory is made, the index rebuilt and the cap set, as needed."""
        with self._translating_errors():
            yield self._prepare()

    @contextlib.contextmanager
    def listing(self) -> Iterator[Index]:
        """Give the index to a reader. Where there is no sound one, it is made in memory from the files."""
        with self._translating_errors():
            if index := self._from_index(
                lambda candidate: candidate.query("PRAGMA quick_check") == [("ok",)] and candidate
            ):
                yield index
                return
            with contextlib.closing(Index()) as index:
                index.insert([_described(key, path, size) for key, path, size in self._whole_files()], 0)
                index.set_number("cap", DEFAULT_CAP)
                yield index

    def _from_index(self, question: Callable[[Index], T]) -> T | None:
        """Ask the index without writing to it. Return None if it is missing, unfinished or cannot be read."""
        try:
            with self._translating_errors():
                if self._index_path.exists() and (index := self._connect()).has_tables() and index.number("scanned"):
                    return question(index)
        except TierError as error:
            if not error.is_refusal:
                raise
        return None

    def _discard_index(self) -> None:
        for suffix in ("-journal", ""):
            with contextlib.suppress(OSError):
                os.unlink(f"{self._index_path}{suffix}")

    def _current(self) -> Index | None:
        """Return the open index, unless its file has been deleted, replaced or emptied since."""
        with contextlib.suppress(FileNotFoundError):
            if (known := self._connection) and known[1] == (status := self._index_path.stat()).st_ino:
                return known[0] if status.st_size else None
        return None

    def _connect(self) -> Index:
        with self._connecting:
            if not (index := self._current()):
                index = Index(str(self._index_path))
                self._connection = index, self._index_path.stat().st_ino
            return index

    def _create_index(self) -> Index:
        (index := self._connect()).create_tables()
        return index

    def _prepare(self) -> Index:
        with self._connecting:
            if self._prepared and self._prepared is self._current():
                return self._prepared
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._root.mkdir(mode=0o700, exist_ok=True)
            try:
                index = self._create_index()
            except sqlite3.Error as error:
                if _code(error) not in _DAMAGE:
                    raise
                self._discard_index()
                index = self._create_index()
            if not index.number("scanned") or self._new_cap not in (None, index.number("cap")):
                with self.writing(index):
                    if self._new_cap or not index.number("cap"):
                        index.set_number("cap", self._new_cap or DEFAULT_CAP)
                    if not index.number("scanned"):
                        self.rescan(index)
                    self.shrink(index, index.number("cap"))
            self._prepared = index
            return index

    @contextlib.contextmanager
    def writing(self, index: Index) -> Iterator[None]:
        """Hold the writers' lock, and first delete what a writer that died has left half done."""
        descriptor = os.open(self._root / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + LOCK_SECONDS
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TierError("another process keeps it locked")
                time.sleep(0.002)
            self.delete(index, [key for (key,) in index.query("SELECT key FROM entries WHERE ready = 0")])
            yield
        finally:
            os.close(descriptor)

    def files(self) -> Iterator[tuple[bytes, Path]]:
        """Yield the key and the path of every entry's file, whole or half written."""
        for folder in self._root.iterdir():
            is_ours = re.fullmatch("[0-9a-f]{2}", folder.name) and folder.is_dir() and not folder.is_symlink()
            for path in folder.iterdir() if is_ours else ():
                name = _ENTRY_NAME.fullmatch(path.name)
                if name and name[1][:2] == folder.name and path.is_file() and not path.is_symlink():
                    yield bytes.fromhex(name[1]), path

    def _whole_files(self) -> Iterator[tuple[bytes, Path, int]]:
        for key, path in self.files():
            with contextlib.suppress(FileNotFoundError):  # a writer has just evicted it
                if path.suffix != ".part":
                    yield key, path, path.stat().st_size

    def rescan(self, index: Index) -> None:
        """Make the index list exactly the files that exist. The caller holds `writing`."""
        listed = dict(index.query("SELECT key, size FROM entries"))
        with index.transaction():
            for key, path in self.files():
                if path.suffix == ".part":
                    path.unlink()
                elif listed.pop(key, None) != (size := path.stat().st_size):
                    index.remove([key])
                    index.insert([_described(key, path, size)], 0)
            index.remove(list(listed))
            if not index.number("scanned"):  # so that pruning needs no room on a full disk before it has freed some
                index.set_number("scanned", 1)

    def delete(self, index: Index, keys: Sequence[bytes]) -> None:
        """Delete these entries. The caller holds `writing`."""
        if keys:
            self._unlink(keys)
            with index.transaction():
                index.remove(keys)

    def _unlink(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            for suffix in ("safetensors", "part"):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                    self.path(key, suffix).unlink()

    def shrink(self, index: Index, cap: int) -> None:
        """Evict entries until the tier is within `cap`. The caller holds `writing`."""
        self.delete(index, index.make_room(cap - _index_bytes(index), [], index.touch([]), {})[1])

    def present(self, keys: Sequence[bytes]) -> set[bytes]:
        if (listed := self._from_index(lambda index: index.present(keys))) is not None:
            return listed
        with self._translating_errors():
            return {key for key in keys if self.path(key).is_file()}

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        blobs: list[bytes | None] = []
        for key in keys:
            try:
                blobs.append(self.path(key).read_bytes() if self.path(key).is_file() else None)
            except FileNotFoundError:
                blobs.append(None)
            except OSError as error:
                raise TierError(error.strerror) from None
        return blobs

    def open(self, key: bytes) -> Archive:
        return Archive.of_path(self.path(key))

    def add(self, entries: Sequence[Entry], chain: Sequence[bytes], hints: Hints) -> bool:
        with self.index() as index, self.writing(index):
            with index.transaction():
                growth = _INDEX_SLACK_BYTES + _INDEX_BYTES_AN_ENTRY * len(entries) if entries else 0
                admitted, victims = index.admit(
                    index.number("cap") - _index_bytes(index) - growth, entries, chain, hints, ready=False
                )
                self._unlink(victims)
            keys = [entry.key for entry in admitted]
            try:
                for entry in admitted:
                    self._write(entry)
            except OSError:
                self.delete(index, keys)
                raise
            index.mark_ready(keys)
            return len(index.present([entry.key for entry in entries])) == len(entries)

    def _write(self, entry: Entry) -> None:
        partial = self.path(entry.key, "part")
        partial.parent.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.write(entry.data)
        partial.replace(self.path(entry.key))

    def remove(self, keys: Sequence[bytes]) -> None:
        with self.index() as index, self.writing(index):
            self.delete(index, keys)

    def count(self, counts: Counter[str]) -> None:
        """Add to the totals that `kvfold store stats` shows."""
        with self.index() as index, index.transaction():
            for name, count in counts.items():
                index.set_number(name, index.number(name) + count)

    def used_bytes(self) -> int:
        """Return the tier's size.

        The first call sets up the directory, but an existing store is usable without that.
        """
        try:
            with self.index() as index:
                return size_of(index)
        except TierError:
            with self._translating_errors(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return self._from_index(size_of) or sum(size for _, _, size in self._whole_files())
            raise

    def close(self) -> None:
        if self._connection:
            self._connection[0].close()


def size_of(index: Index) -> int:
    """Return the bytes that count against the cap: the entries and the index itself."""
    return index.number("bytes") + _index_bytes(index)


def _index_bytes(index: Index) -> int:
    return int(index.query("PRAGMA page_count")[0][0] * index.query("PRAGMA page_size")[0][0])


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _described(key: bytes, path: Path, size: int) -> Entry:
    try:
        archive = Archive.of_path(path)
        return Entry(key, size, archive.field("tokens", int), archive.field("label", str))
    except (InputError, FileNotFoundError):
        return Entry(key, size, 0, "unreadable")
