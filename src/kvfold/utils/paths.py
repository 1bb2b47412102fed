"""The default directory for kvfold's files, and atomic replacement of a file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from kvfold.utils.errors import InputError

PathName = str | os.PathLike[str]

_PARTIAL_PREFIX, _PARTIAL_SUFFIX = ".kvfold-", ".part"


def cache_directory() -> Path:
    return platformdirs.user_cache_path("kvfold")


def checked_path(path: object, what: str) -> Path:
    with suppress(UnicodeEncodeError):
        if isinstance(path, str | os.PathLike) and (name := os.fsencode(path)) and b"\0" not in name:
            return Path(os.path.expanduser(os.fsdecode(name)))
    raise InputError(f"{what} must be a path, not {path!r}.")


@contextmanager
def replacing(name: Path) -> Iterator[BinaryIO]:
    """Yield a private temporary file that replaces `name` on success. A failure leaves the old file as it was."""
    path = Path(os.path.realpath(name))
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"Cannot write {name}: it is not a file.")
    try:
        descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, suffix=_PARTIAL_SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}.") from None


def remove_partial_files(folder: Path) -> None:
    """Delete what killed processes left of `replacing`. No other process may be writing to the folder."""
    for partial in folder.glob(f"{_PARTIAL_PREFIX}*{_PARTIAL_SUFFIX}"):
        partial.unlink(missing_ok=True)
