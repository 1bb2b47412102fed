"""Reads the user's documents, questions and answers from JSON Lines, JSON or a spreadsheet's text."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kvfold.errors import InputError
from kvfold.text import MAX_FILE_BYTES, read_text

_NAMES = {
    "document": ("document", "context", "passage", "text", "input"),
    "question": ("question", "questions", "query", "instructions", "input"),
    "answer": ("answer", "answers", "output", "outputs", "target"),
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20


@dataclass(frozen=True)
class Question:
    document: str
    question: str
    answers: tuple[str, ...]
    """Any one of them is right."""


def read_questions(path: Path) -> list[Question]:
    text = read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    questions = []
    try:
        for line, record in (_json_records if is_json else _table_records)(text):
            try:
                questions += _questions_in(record)
            except _Malformed as error:
                raise _Malformed(f"line {line}: {error}") from None
    except _Malformed as error:
        raise InputError(f"{path}, {error}.") from None
    if not questions:
        raise InputError(f"{path} has no questions in it.")
    return questions


class _Malformed(Exception):
    pass


def _json_records(text: str) -> Iterator[tuple[int, object]]:
    """Objects one after another, on lines of their own or not, and in an array or not."""
    # Numbers stay as they were written: 1.50 is not the answer 1.5.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str)
    between = re.compile(r"[\s,\[\]\ufeff]*" if text.lstrip().startswith("[") else r"[\s,\ufeff]*")
    position, counted, line = 0, 0, 1
    while (gap := between.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _Malformed(
                f"line {line}: the record that starts here is not JSON ({error.msg.removesuffix(' at')})"
            ) from None
        except RecursionError:
            raise _Malformed(f"line {line}: it is nested too deeply") from None
        yield line, record


def _table_records(text: str) -> Iterator[tuple[int, object]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    lines = text.split("\n", _MOST_TITLE_LINES)
    skipped, separator = _find_header(lines[:_MOST_TITLE_LINES])
    reader = csv.reader(
        io.StringIO("\n".join(lines[skipped:])), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = skipped + 1
    try:
        header = [_plain(name) for name in next(reader)]
        while header and not header[-1]:  # or a stray separator in a row would shift its cells unnoticed
            header.pop()
        if twice := [name for names in _NAMES.values() for name in names if header.count(name) > 1]:
            raise _Malformed(f"line {line}: there are two columns named {twice[0]}")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _Malformed(
                    f"line {line}: it has {len(cells)} cells, and the header {len(header)}. "
                    f"Put quotes around text that contains {separator!r}"
                )
            if any(cell.strip() for cell in cells) and [_plain(cell) for cell in cells[: len(header)]] != header:
                yield line, dict(zip(header, cells + [""] * len(header), strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise _Malformed(f"line {line}: a quote is not closed, or is followed by more text ({error})") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            if len(_roles(dict.fromkeys(map(_plain, line.split(separator))))) == len(_NAMES):
                return index, separator
    raise _Malformed(
        f"line 1: none of the first {_MOST_TITLE_LINES} lines names the columns document, question and answer"
    )


def _plain(name: str) -> str:
    return name.strip().strip("\"'*:#").strip().lower()


def _roles(record: Mapping[str, object]) -> dict[str, str]:
    """The field for each role. `input` is the document, unless another field is."""
    roles: dict[str, str] = {}
    for role, names in _NAMES.items():
        if found := [name for name in names if name in record and name not in roles.values()]:
            roles[role] = found[0]
    return roles


def _questions_in(record: object) -> list[Question]:
    if not isinstance(record, dict):
        raise _Malformed("expected an object with a document, a question and an answer")
    fields = {_plain(name): value for name, value in record.items()}
    roles = _roles(fields)
    if missing := [role for role in _NAMES if role not in roles]:
        raise _Malformed(f"it has no {missing[0]}; its fields are {', '.join(map(str, record)) or 'none'}")
    document, asked, answered = (fields[roles[role]] for role in _NAMES)
    if not isinstance(asked, list):
        asked, answered = [asked], [answered]
    if not isinstance(answered, list) or len(answered) != len(asked):
        raise _Malformed(f"it has {len(asked)} questions, so it needs a list of as many answers")
    return [
        Question(_text(document, "document"), _text(question, "question"), _answers(answer))
        for question, answer in zip(asked, answered, strict=True)
    ]


def _answers(value: object) -> tuple[str, ...]:
    if isinstance(value, dict) and "text" in value:  # as in SQuAD
        value = value["text"]
    return tuple(
        _text(answer, "answer")
        for answer in (value if isinstance(value, list) and value else [None if value == [] else value])
    )


def _text(value: object, role: str) -> str:
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        value = value["text"]
    if value is not None and not isinstance(value, str):
        raise _Malformed(f"the {role} must be text, not a {type(value).__name__}")
    if not value or not value.strip():
        raise _Malformed(f"the {role} is empty")
    if re.search(r"[\ud800-\udfff]", value):
        raise _Malformed(f"the {role} has half of a Unicode surrogate pair")
    return value.strip()
