"""The process's own memory. The C heap keeps freed activations, and can grow to several times what is in use."""

import contextlib
import ctypes

import psutil


def anonymous_bytes() -> int:
    """The resident memory that no file backs."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def trim(above: int = 0) -> None:
    """Has the C library return what it holds free, if the process has more than so many bytes."""
    if anonymous_bytes() > above:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
