"""Finds and checks the directories that spill files go in."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from kvfold.paging.spill_file import SpillFile
from kvfold.utils.errors import InputError, SpillError
from kvfold.utils.paths import cache_directory, checked_path

SpillDirs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
MAX_DIRECTORIES = 64


def default_directory() -> Path:
    return cache_directory() / "spill"


def checked_directories(spill_dirs: SpillDirs) -> list[Path]:
    """Return the directories as paths, creating any that are missing. Raises `SpillError` if one is unwritable."""
    listed = isinstance(spill_dirs, Iterable) and not isinstance(spill_dirs, str | bytes)
    given: list[object] = list(spill_dirs) if listed else [] if spill_dirs is None else [spill_dirs]  # type: ignore[arg-type]
    if len(given) > MAX_DIRECTORIES:
        raise InputError(f"There can be at most {MAX_DIRECTORIES} spill directories, not {len(given)}.")
    return [_checked(name) for name in given or [default_directory()]]


def _checked(name: object) -> Path:
    directory = checked_path(name, "Each of spill_dirs").absolute()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise SpillError(
            f"Cannot spill to {directory}: {cause}. Choose another with spill_dirs or --spill-dir."
        ) from None
    SpillFile(directory).write(np.zeros(1, np.int64), np.zeros((1, 1), np.uint8))
    if _is_in_ram(directory):
        warnings.warn(
            f"The spill directory {directory} is itself in RAM, so spilling there frees no memory. "
            "Choose one on a disk with spill_dirs or --spill-dir.",
            stacklevel=6,
        )
    return directory


def _is_in_ram(directory: Path) -> bool:
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    device = directory.stat().st_dev
    for mount in mounts:
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            kind, _, source = mount.partition(" - ")[2].partition(" ")
            return kind in ("tmpfs", "ramfs", "devtmpfs") or source.startswith(("/dev/zram", "/dev/ram"))
    return False
