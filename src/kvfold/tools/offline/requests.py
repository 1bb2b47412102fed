"""Reads a job's requests from OpenAI's batch format, plain records, a table or a text. No torch."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvfold.tools.offline import fields as plain
from kvfold.utils.errors import InputError
from kvfold.utils.records import JSON_SUFFIXES, WrittenFloat, json_records, normalized_fields, suffix_of, unique_fields
from kvfold.utils.tables import Malformed, NoHeader, normalize_name, table_records
from kvfold.utils.text import read_text

MOST_BYTES = 200 << 20
MOST_ID_CHARACTERS = 512
PLAIN_DEFAULTS = {"max_tokens": 256, "temperature": 0}
"""The options of prompts that come without a body."""

_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"
_ENVELOPE = "custom_id", "method", "url", "body"
_SHAPES = 'It must be an object like {"prompt": "..."} or {"custom_id": "1", "body": {"messages": [...]}}.'
_REQUEST_FIELD = r'"(custom_id|body|messages|prompt|question|instruction|input|text|query)"\s*:'
_UNDECODED = re.compile("[\udc80-\udcff]")
_MOST_NAMED = 8
_STRUCTURED_SUFFIXES = ".yaml", ".yml", ".toml", ".xml", ".html", ".htm", ".rtf"


@dataclass(frozen=True, slots=True)
class BatchRequest:
    line: int
    custom_id: str | None
    body: str
    """The body as JSON. For a line with a `problem`, any text that tells it from other lines."""
    is_chat: bool = True
    problem: str = ""


def read_requests(path: Path, defaults: dict[str, Any], ignore_columns: Collection[str] = ()) -> list[BatchRequest]:
    """Read a job's input. `defaults` fill the bodies' missing fields. Raises if a column with data would go unused."""
    text, suffix = read_text(path, limit=MOST_BYTES, unpacks=True, keeps_bad_bytes=True), suffix_of(path)
    reader, beginning = _Reader(defaults, ignore_columns), text[:65536]
    try:
        if suffix in JSON_SUFFIXES or _looks_like_json(beginning):
            requests = list(reader.from_json(text))
        elif suffix in (".csv", ".tsv") or plain.looks_like_header(beginning.lstrip().partition("\n")[0]):
            requests = list(reader.from_table(text, is_tsv=suffix == ".tsv"))
        elif suffix in _STRUCTURED_SUFFIXES:
            raise InputError(
                f"{path} is a {suffix} file, whose lines are not prompts. Save it as JSON Lines or CSV, or as .txt "
                "with a prompt on each line."
            )
        else:
            requests = [reader.from_fields(line, {"prompt": prompt}) for line, prompt in _lines(text)]
    except Malformed as error:
        raise InputError(f"{path}, {error}.") from None
    if unused := list(reader.unused)[:_MOST_NAMED]:
        raise InputError(
            f"{path} has data that no request would use, in {', '.join(unused)} (line {reader.unused[unused[0]]}). "
            "Name such a column or field prompt, context, system or id, or leave it out with "
            f"{' '.join(f'--ignore-column {name}' for name in unused)}."
        )
    if not requests:
        raise InputError(f"{path} has no requests in it.")
    if all(request.problem for request in requests):
        raise InputError(f"{path} has no request that can be run. Line {requests[0].line}: {requests[0].problem}")
    first_places: dict[str | None, int] = {}
    for place, request in enumerate(requests):
        if not request.problem and (first := first_places.setdefault(request.custom_id, place)) != place:
            requests[place] = replace(request, problem=f"Its id is already that of line {requests[first].line}.")
    return requests


def _looks_like_json(text: str) -> bool:
    """Whether a text is JSON records. A prompt may quote JSON, so past line 1 only OpenAI's field names count."""
    is_batch = re.search(r'^[^\w\n]{0,20}\{.*"(custom_id|body)"\s*:', text, re.M)
    return bool(is_batch or (re.match(r'\s*(\[\s*)?\{\s*"', text) and re.search(_REQUEST_FIELD, text, re.I)))


def _looks_like_prose(text: str) -> bool:
    """Whether a file without a header is sentences, and cannot be a table whose columns have other names."""
    lines = [line for _, line in _lines(re.sub(r'"[^"]*"', "a quoted text", text))]
    counts = {line.count(",") + line.count(";") for line in lines}
    is_aligned = len(lines) > 1 and len(counts) == 1 and counts != {0}
    has_separator = any(re.search(r"[\t|]|[,;](?! )", line) for line in lines)
    return len(lines[0].split()) >= 3 and not is_aligned and not has_separator


def _lines(text: str) -> Iterator[tuple[int, str]]:
    stripped = (line.strip(" \t\ufeff") for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(stripped, 1) if line.strip())


def _sentence(error: Malformed) -> str:
    return f"{str(error)[0].upper()}{str(error)[1:]}."


class _Reader:
    def __init__(self, defaults: dict[str, Any], ignore_columns: Collection[str]) -> None:
        self._defaults, self._ignored = defaults, {normalize_name(name) for name in ignore_columns}
        self._unnamed = Counter[int]()
        self.unused: dict[str, int] = {}
        """The columns and fields that hold data which no request uses, with the first line of each."""

    def _note_unused(self, line: int, names: list[str]) -> None:
        for name in names:
            self.unused.setdefault(name[:80], line)

    def from_json(self, text: str) -> Iterator[BatchRequest]:
        lines = _lines(text)
        if re.match(r"\s*(\[\s*\{|\{[ \t]*\n)", text):  # an array, or objects that each take several lines
            try:
                records = list(json_records(text, keeps_numbers=False))
            except Malformed:
                if not re.search(r'^[ \t\[]*\{(?=.*"custom_id").*\}[ \t,]*$', text, re.M):
                    raise  # its lines are not requests, so there is no telling where the next one begins
                bare = ((number, line.removeprefix("[").rstrip(",]")) for number, line in lines)
                lines = ((number, line) for number, line in bare if line)
            else:
                yield from (self._from_record(number, record) for number, record in records)
                return
        for number, line in lines:
            try:
                record = json.loads(line, parse_float=WrittenFloat, object_pairs_hook=unique_fields)
                yield self._from_record(number, record)
            except RecursionError:
                yield BatchRequest(number, None, line, problem="It is nested too deeply.")
            except Malformed as error:
                yield BatchRequest(number, None, line, problem=_sentence(error))
            except ValueError as error:
                cause = (
                    f"{error.msg.removesuffix(' at')} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else "a number is too long"
                )
                yield BatchRequest(number, None, line, problem=f"It is not JSON: {cause}.")

    def _from_record(self, line: int, record: object) -> BatchRequest:
        try:
            fields = normalized_fields(record, normalize_name) if isinstance(record, dict) else {}
        except Malformed as error:
            return BatchRequest(line, None, json.dumps(record), problem=_sentence(error))
        if "body" not in fields and plain.has_prompt(fields):
            return self.from_fields(line, {name: value for name, value in fields.items() if name != "model"})
        name, body = _id_of(fields.get("custom_id")), fields.get("body")
        url = fields.get("url") or (_COMPLETION if isinstance(body, dict) and "prompt" in body else _CHAT)
        if not isinstance(body, dict):
            problem = _SHAPES
        elif name is None:
            problem = f"It needs a custom_id: a text of up to {MOST_ID_CHARACTERS} characters."
        elif url not in (_CHAT, _COMPLETION):
            problem = f"The url must be {_CHAT} or {_COMPLETION}, not {url!r:.80}."
        elif str(fields.get("method", "POST")).upper() != "POST":
            problem = "The method must be POST."
        elif body.get("stream"):
            problem = "A batch's answers cannot be streamed."
        else:
            others = (key for key in fields if key not in _ENVELOPE and key not in self._ignored)
            self._note_unused(line, [key for key in others if not plain.is_blank(fields[key])])
            given = {key: value for key, value in body.items() if value is not None and key != "model"}
            return _request(line, name, self._defaults | given, is_chat=url == _CHAT)
        return BatchRequest(line, name, json.dumps(record), problem=problem)

    def from_table(self, text: str, *, is_tsv: bool) -> Iterator[BatchRequest]:
        try:
            rows = list(table_records(text, plain.COLUMNS, is_tsv=is_tsv))
        except NoHeader:
            if not _looks_like_prose(text):
                raise
            rows = [(line - 1, row) for line, row in table_records(f"prompt\n{text}", plain.COLUMNS, is_tsv=is_tsv)]
        for line, row in rows:
            if isinstance(row, Malformed):
                yield BatchRequest(line, None, "", problem=_sentence(row))
                continue
            for name in ("column_1", "unnamed:_0"):  # the row numbers that pandas and R write
                if row.get(name, "").strip().isdigit():
                    del row[name]
            yield self.from_fields(line, plain.parsed_cells(row))

    def from_fields(self, line: int, fields: dict[str, Any]) -> BatchRequest:
        fields = {name: value for name, value in fields.items() if name not in self._ignored}
        self._note_unused(line, plain.unused_names(fields))
        given = next((fields[name] for name in plain.ID_NAMES if not plain.is_blank(fields.get(name))), None)
        if given is None:
            self._unnamed[line] += 1  # a JSON array may have all its records on one line
            given = f"line-{line}" + f".{self._unnamed[line]}" * (self._unnamed[line] > 1)
        try:
            if (name := _id_of(given)) is None:
                raise Malformed(f"its id must be a text of up to {MOST_ID_CHARACTERS} characters")
            return _request(line, name, PLAIN_DEFAULTS | self._defaults | plain.body_of(fields), is_chat=True)
        except Malformed as error:
            return BatchRequest(line, name, json.dumps(fields), problem=_sentence(error))


def _id_of(value: object) -> str | None:
    return str(value) if type(value) in (str, int) and 0 < len(str(value)) <= MOST_ID_CHARACTERS else None


def _request(line: int, name: str, body: dict[str, Any], *, is_chat: bool) -> BatchRequest:
    has_bad_bytes = _UNDECODED.search(name + json.dumps(body, ensure_ascii=False))
    problem = "It has bytes that are not UTF-8. Save the file as UTF-8." if has_bad_bytes else ""
    return BatchRequest(line, name, json.dumps(body, sort_keys=True), is_chat, problem)
