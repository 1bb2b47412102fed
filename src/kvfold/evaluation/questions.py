"""Reads the user's documents, questions and answers from JSON Lines, JSON or a spreadsheet's text."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kvfold.errors import InputError
from kvfold.records import Columns, Malformed, plain, read_records
from kvfold.text import read_text

_NAMES = {
    "document": ("document", "context", "passage", "text", "input"),
    "question": ("question", "questions", "query", "instructions", "input"),
    "answer": ("answer", "answers", "output", "outputs", "target"),
}


@dataclass(frozen=True)
class Question:
    document: str
    question: str
    answers: tuple[str, ...]
    """Any one of them is right."""


def read_questions(path: Path) -> list[Question]:
    columns = Columns(_NAMES, lambda names: len(_roles(names)) == len(_NAMES), "document, question and answer")
    questions = []
    try:
        for line, record in read_records(path, read_text(path), columns):
            try:
                questions += _questions_in(record)
            except Malformed as error:
                raise Malformed(f"line {line}: {error}") from None
    except Malformed as error:
        raise InputError(f"{path}, {error}.") from None
    if not questions:
        raise InputError(f"{path} has no questions in it.")
    return questions


def _roles(record: Collection[str]) -> dict[str, str]:
    """The field for each role. `input` is the document, unless another field is."""
    roles: dict[str, str] = {}
    for role, names in _NAMES.items():
        if found := [name for name in names if name in record and name not in roles.values()]:
            roles[role] = found[0]
    return roles


def _questions_in(record: object) -> list[Question]:
    if not isinstance(record, dict):
        raise Malformed("expected an object with a document, a question and an answer")
    fields = {plain(name): value for name, value in record.items()}
    roles = _roles(fields)
    if missing := [role for role in _NAMES if role not in roles]:
        raise Malformed(f"it has no {missing[0]}; its fields are {', '.join(map(str, record)) or 'none'}")
    document, asked, answered = (fields[roles[role]] for role in _NAMES)
    if not isinstance(asked, list):
        asked, answered = [asked], [answered]
    if not isinstance(answered, list) or len(answered) != len(asked):
        raise Malformed(f"it has {len(asked)} questions, so it needs a list of as many answers")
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
        raise Malformed(f"the {role} must be text, not a {type(value).__name__}")
    if not value or not value.strip():
        raise Malformed(f"the {role} is empty")
    if re.search(r"[\ud800-\udfff]", value):
        raise Malformed(f"the {role} has half of a Unicode surrogate pair")
    return value.strip()
