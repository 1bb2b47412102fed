"""Measures and trims the C heap, which keeps freed activations and can grow to several times what is in use."""

import contextlib
import ctypes

import psutil


def anonymous_bytes() -> int:
    """Return the process's resident memory that no file backs."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def trim(above: int = 0) -> None:
    """Have the C library return its free memory to the system, if the process holds more than `above` bytes."""
    if anonymous_bytes() > above:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
