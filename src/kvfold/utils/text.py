"""Reads text files as people save them."""

import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any, BinaryIO

from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_size

MAX_FILE_BYTES = 64 << 20

_GZIP = b"\x1f\x8b"
_DOCUMENTS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip archive or an Office document", _GZIP: "gzip data"}
_NOT_IN_TEXT = "\0\u0a00"  # the second is unassigned: it is a UTF-16 line end read in the wrong byte order
_PIECE_CHARACTERS = 1 << 16


def read_text(
    path: Path,
    *,
    limit: int | None = None,
    unpacks: bool = False,
    keeps_bad_bytes: bool = False,
    allow_empty: bool = False,
) -> str:
    """Return the text of a UTF-8, UTF-16 or UTF-32 file, with `\\n` for line ends. The path `-` is standard input.

    With `unpacks`, gzip data is decompressed. With `keeps_bad_bytes`, bytes that are not UTF-8 become lone surrogates.
    With `allow_empty`, a blank file gives an empty string and no error.
    """
    limit = limit or MAX_FILE_BYTES
    name = "Standard input" if str(path) == "-" else str(path)
    try:
        with _opened(path) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if unpacks and data.startswith(_GZIP) and len(data) <= limit:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name} is damaged gzip data: {error}.") from None
    if len(data) > limit:
        raise InputError(f"{name} is larger than the limit of {format_size(limit)}. Split it.")
    text = _decode(data, name, keeps_bad_bytes).lstrip("\ufeff").removesuffix("\x1a")
    if not text.strip():
        if allow_empty:
            return ""
        raise InputError(f"{name} has no text in it.")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def read_lines(path: Path) -> Generator[str, None, None]:
    """Yields the text of a file or of gzip data a line at a time, reading no further than the caller asks.

    A very long line comes in pieces, of which only the last ends with `\\n`. Bytes that are not text become U+FFFD.
    """
    name = "Standard input" if str(path) == "-" else str(path)
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(_opened(path))
            stack.callback((file := io.BufferedReader(file)).detach)
            if file.peek(len(_GZIP)).startswith(_GZIP):
                file = gzip.GzipFile(fileobj=file)
            stack.callback((text := io.TextIOWrapper(file, _encoding_of(file.peek(8), name), "replace")).detach)
            while line := text.readline(_PIECE_CHARACTERS):
                yield line.lstrip("\ufeff").removesuffix("\x1a")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is damaged gzip data: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def _opened(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    if str(path) != "-":
        return path.open("rb")
    if sys.stdin is None:
        raise InputError("Standard input is closed. Name a file.")
    return contextlib.nullcontext(sys.stdin.buffer)


def _encoding_of(data: bytes, name: str) -> str:
    """Return UTF-8, unless a byte-order mark or the zero bytes of the first character say UTF-16 or UTF-32.

    Nothing is inferred from the content: statistical detectors read some Windows-1252 and UTF-8 files as UTF-16.
    """
    for signature, kind in _DOCUMENTS.items():
        if data.startswith(signature):
            raise InputError(f"{name} is {kind}, not a text file. Extract its text first.")
    return json.detect_encoding(data).removesuffix("-sig")


def _decode(data: bytes, name: str, keeps_bad_bytes: bool) -> str:
    encoding = _encoding_of(data, name)
    try:
        text = data.decode(encoding, "surrogateescape" if keeps_bad_bytes and encoding == "utf-8" else "strict")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise InputError(
            f"{name} is not {encoding.upper()} text: line {line} has the byte 0x{data[error.start]:02x}. It is a "
            "binary file, or in an older encoding that cannot be told from others. Save it as UTF-8."
        ) from None
    if any(character in text for character in _NOT_IN_TEXT):
        raise InputError(f"{name} is a binary file, or UTF-16 without a byte-order mark. Save text as UTF-8.")
    return text


def sample_text() -> str:
    """Return some 100,000 tokens of real English: the language reference that comes with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
