"""Byte sizes and counts as people write them."""

import math
import numbers
import re
from fractions import Fraction

from kvfold.utils.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?", re.ASCII)
_COUNT = re.compile(r"(\d{1,20}|\d{1,3}(?:[,_ ]\d{3}){1,5})|(\d{1,9}(?:\.\d{1,9})?)\s*([km])", re.ASCII)

MOST_COUNT = 1 << 29


def parse_size(size: int | float | str, name: str) -> int:
    """Return bytes from a number or a text. `MB` is 10^6; `MiB` and a bare `M` are 2^20. Errors mention `name`."""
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


def parse_count(count: int | str, name: str) -> int:
    """Return a count from a number or a text such as `32768`, `32,768` or `32k`. k is 1,024, and m its square."""
    value = 0
    if isinstance(count, str):
        if match := _COUNT.fullmatch(count.strip().lower()):
            plain, number, prefix = match.groups()
            value = int(re.sub(r"\D", "", plain) if plain else Fraction(number) * 1024 ** ("km".index(prefix) + 1))
    elif isinstance(count, numbers.Integral) and not isinstance(count, bool):
        value = int(count)
    if not 0 < value <= MOST_COUNT:
        raise InputError(
            f"{name} must be a whole number from 1 to {MOST_COUNT:,}, such as 8000 or '32k', not {count!r}."
        )
    return value


def size_above(count: int) -> str:
    """Return a short text that `parse_size` reads as at least `count` bytes."""
    power, unit = next((pair for pair in ((3, "GiB"), (2, "MiB")) if count >= 10 * 1024 ** pair[0]), (1, "KiB"))
    return f"{math.ceil(10 * count / 1024**power) / 10:g}{unit}" if count < 1 << 40 else f"{-(-count >> 30)}GiB"


def exact_size(count: int) -> str:
    """Return a text that `parse_size` reads as exactly `count` bytes."""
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
