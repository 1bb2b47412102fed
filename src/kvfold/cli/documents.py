"""Reads the documents of `generate` and `chat`: every --file, and what is piped in."""

import contextlib
import io
import os
import select
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from kvfold.cli.history import Document
from kvfold.cli.output import note
from kvfold.utils.errors import InputError
from kvfold.utils.text import read_text

STANDARD_INPUT = Path("-")
_PIPE_SECONDS = 30


def is_standard_input(path: Path) -> bool:
    """Whether the path is `-`, or another name of what standard input reads, such as /dev/stdin."""
    with contextlib.suppress(OSError):
        return path == STANDARD_INPUT or (
            sys.stdin is not None and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
        )
    return False


def read_files(paths: Sequence[Path] | None) -> list[Document]:
    return [_document(path, read_text(path)) for path in dict.fromkeys(paths or ())]


def read_piped(*, is_only_input: bool) -> list[Document]:
    """Return the text on standard input as a document, or none for a terminal and for closed or empty input.

    A silent pipe may be a slow program's or one that a parent process leaves open for ever. Going on without it could
    drop a document, so after a while it is refused, unless there is nothing else to answer.
    """
    if sys.stdin is None:
        return []
    with contextlib.suppress(io.UnsupportedOperation):  # a stream in memory is always ready
        if stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):  # a terminal, or /dev/null, which nohup makes unreadable
            return []
        if not select.select([sys.stdin], [], [], 1)[0]:
            note("Waiting for a document on standard input")
            if not select.select([sys.stdin], [], [], None if is_only_input else _PIPE_SECONDS)[0]:
                raise InputError(
                    f"Standard input is a pipe that has sent nothing for {_PIPE_SECONDS} s. If the document comes from "
                    "there, add --file - to wait for it. If not, close the pipe or add < /dev/null."
                )
    text = read_text(STANDARD_INPUT, allow_empty=True)
    return [_document(STANDARD_INPUT, text)] if text else []


def to_attach(documents: list[Document], attached: Sequence[Document] = ()) -> list[Document]:
    """Return the documents that a chat does not have yet. A chat's only document loses its name."""
    known = {document["text"] for document in attached}
    new = [document for document in documents if document["text"] not in known]
    return [{"text": new[0]["text"]}] if len(new) == 1 and not attached else new


def _document(path: Path, text: str) -> Document:
    # A file's name may hold bytes that are not text, which a tokenizer refuses.
    name = "standard input" if path == STANDARD_INPUT else os.fsencode(path).decode(errors="replace")
    return {"name": name, "text": text.strip("\n")}
