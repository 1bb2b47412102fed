"""Parses a request's JSON, after a quick scan has bounded the time and the memory that this takes."""

import json
import sys
from typing import Any

import numpy as np

from kvfold.server.errors import ApiError

MOST_CONTAINERS = 100_000
MOST_STRINGS = 400_000
MOST_VALUES = 2_200_000
MOST_DEPTH = 100

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


def parse_json(data: bytes | bytearray) -> Any:
    """Raises a 400 for what is not JSON, or is past one of this module's limits."""
    try:
        # The scan reads bytes, and in UTF-16 half of a character can look like a quote.
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
            data = data.decode(encoding).encode()
        _check_shape(data)
        return json.loads(data.decode("utf-8-sig", "surrogatepass"))
    except (UnicodeError, json.JSONDecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {getattr(error, 'reason', error)}.") from None
    except ValueError:
        raise ApiError(400, f"The body has a number of over {sys.get_int_max_str_digits():,} digits.") from None


def _check_shape(data: bytes | bytearray) -> None:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = np.frombuffer(data.translate(None, _NOT_PUNCTUATION), np.uint8)
    is_quote = punctuation == ord('"')
    _check_count(np.count_nonzero(is_quote) // 2, MOST_STRINGS, "strings and keys")
    outside = punctuation * ~np.logical_xor.accumulate(is_quote)
    opens = (outside == ord("[")) | (outside == ord("{"))
    _check_count(np.count_nonzero(opens), MOST_CONTAINERS, "lists and objects")
    _check_count(np.count_nonzero(outside == ord(",")) + 1, MOST_VALUES, "values")
    closes = np.flatnonzero((outside == ord("]")) | (outside == ord("}")))[:MOST_CONTAINERS]
    starts = np.flatnonzero(opens)
    depths = np.arange(1, len(starts) + 1) - np.searchsorted(closes, starts)
    if depths.max(initial=0) > MOST_DEPTH:
        raise ApiError(400, f"The body is nested too deeply: the limit is {MOST_DEPTH} levels.")


def _check_count(count: int | np.integer, most: int, what: str) -> None:
    if count > most:
        raise ApiError(400, f"The body has {count:,} {what}, and the limit is {most:,}. Send a smaller request.")
