"""Byte sizes as people write them."""

import math
import numbers
import re
from fractions import Fraction

from kvfold.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?", re.ASCII)


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes from a number or a text. `MB` is 10^6; `MiB` and a bare `M` are 2^20. Errors mention `name`."""
    count = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, suffix = match.groups()
            power = "kmgt".index(prefix) + 1 if prefix else 0
            count = int(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and math.isfinite(size):
        count = int(size)
    if count <= 0:
        raise InputError(f"{name} must be a positive size, such as 1000000, '64MiB' or '1.5 GB', not {size!r}.")
    return count


def exact_size(count: int) -> str:
    """A text that `parse_size` reads back to the byte."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count and count % 1024**power == 0:
            return f"{count // 1024**power}{unit}"
    return str(count)


def format_sizes(held: int, offloaded: int) -> str:
    return format_size(held) + (f" + {format_size(offloaded)} offloaded" if offloaded else "")


def format_size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"
