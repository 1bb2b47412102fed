"""Remembers digests that take seconds to compute, in the user's cache directory."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from kvfold.utils.errors import InputError
from kvfold.utils.paths import cache_directory, replacing

_DIGEST_DIGITS = 32
_SETTLED_SECONDS = 2.0  # a write this soon after the last one may leave a file's times as they are


def stamp_of(status: os.stat_result) -> list[int]:
    """Return what changes whenever a file does. No program can set a file's ctime back."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(kind: str, key: str, compute: Callable[[], str], files: Iterable[os.stat_result] = ()) -> str:
    """Return the digest that is noted under `key`, or compute it. `files` are those whose stamps are in the key."""
    note = cache_directory() / kind / key
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == _DIGEST_DIGITS:
            return known
    is_settled = all(time.time() - status.st_ctime >= _SETTLED_SECONDS for status in files)
    digest = compute()
    if is_settled:
        with contextlib.suppress(OSError, InputError):  # it only saves time
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(note) as file:
                file.write(digest.encode())
    return digest
