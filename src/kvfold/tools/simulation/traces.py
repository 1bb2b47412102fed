"""Reads published traces of requests, and tells them apart by their columns."""

import contextlib
import functools
import math
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvfold.tools.simulation import cells
from kvfold.tools.simulation.workload import Workload
from kvfold.utils.errors import InputError
from kvfold.utils.records import normalized_fields, read_records
from kvfold.utils.sizes import format_size
from kvfold.utils.tables import Columns, Malformed
from kvfold.utils.text import read_lines

MAX_TRACE_BYTES = 256 << 20

_ROWS_AHEAD = 4000  # read past the wanted ones, to see whether the trace is in the order of time

# By the prompt's column: whose layout it is, and the unit of its times. Azure's are dates.
_LAYOUTS = {
    "contexttokens": ("Azure", None),
    "numprefilltokens": ("Vidur", 1.0),
    "requesttokens": ("BurstGPT", 1.0),
    "inputlength": ("Mooncake", 0.001),
}
_PLAIN = "plain", 1.0
_TIMES = "timestamp", "arrivedat", "arrivaltime", "arrival", "time"
_OTHER_TIMES = "starttime", "createdat", "created", "datetime", "ts", "date"
_UNITS = {
    "s": 1.0,
    "sec": 1.0,
    "seconds": 1.0,
    "ms": 1e-3,
    "millis": 1e-3,
    "milliseconds": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
}
_TIME_WITH_UNIT = f"(?:{'|'.join(_TIMES + _OTHER_TIMES)})({'|'.join(_UNITS)})"
# Beside a more exact name, these hold something else, such as the text or a duration.
_VAGUE = {"prompt", "input", "output", *(name + unit for name in ("time", *_OTHER_TIMES) for unit in ("", *_UNITS))}
_NAMES = {
    "prompt": (*_LAYOUTS, "prompttokens", "inputtokens", "promptlength", "promptlen", "inputlen", "prompt", "input"),
    "output": (
        *("generatedtokens", "numdecodetokens", "responsetokens", "outputlength", "outputtokens"),
        *("completiontokens", "outputlen", "output"),
    ),
    "time": tuple(name + unit for name in _TIMES + _OTHER_TIMES for unit in ("", *_UNITS)),
    "blocks": ("hashids",),
}
_WANTED = "of a prompt's and an output's length, such as prompt_tokens and output_tokens"

T = TypeVar("T")


@functools.lru_cache(maxsize=256)
def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@functools.lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Return the columns among `names` that could hold each quantity, the most probable first."""
    by_role = {role: [name for name in known if name in names] for role, known in _NAMES.items()}
    return {role: names for role, names in by_role.items() if names}


_HEADER = Columns(
    _NAMES, lambda names: _candidates(tuple(names)).keys() >= {"prompt", "output"}, _WANTED, _bare, holds_text=False
)


def read_trace(path: Path, most: int | None = None) -> Workload:
    """Reads the `most` earliest requests. A trace that begins in the order of time is read only that far."""
    try:
        with contextlib.closing(read_lines(path)) as lines:
            for text, is_whole in _growing_text(path, lines, most):
                if workload := _try_reading(path, text, most, is_whole=is_whole):
                    return workload
    except Malformed as error:
        raise InputError(f"{path}, {error}.") from None
    raise InputError(f"{path} has no requests in it.")


def _growing_text(path: Path, lines: Iterator[str], most: int | None) -> Iterator[tuple[str, bool]]:
    """Yields ever longer beginnings of the file, and whether each is all of it."""
    too_large = f"{path} is larger than the limit of {format_size(MAX_TRACE_BYTES)}."
    if most is None and os.path.isfile(path) and os.path.getsize(path) > MAX_TRACE_BYTES:
        raise InputError(f"{too_large} Take only its first rows with --requests.")
    pieces, size, count, wanted = [], 0, 0, math.inf if most is None else most + _ROWS_AHEAD
    for line in lines:
        pieces.append(line)
        if (size := size + len(line)) > MAX_TRACE_BYTES:
            is_unsorted = most is not None and count > most + _ROWS_AHEAD
            remedy = "Sort it by time" if is_unsorted else "Take fewer rows with --requests"
            raise InputError(f"{too_large} {remedy}, so that less of it has to be read.")
        count += line.endswith("\n")
        if count >= wanted or (most and "\0" in line):
            yield "".join(pieces), False
            wanted *= 4
        if "\0" in line:
            raise InputError(f"{path} is a binary file, not text in UTF-8 or UTF-16.")
    text = "".join(pieces)
    pieces.clear()
    yield text, True


def _try_reading(path: Path, text: str, most: int | None, *, is_whole: bool) -> Workload | None:
    """Returns None if the answer needs more of the file. A fault beyond the wanted rows does not matter."""
    rows, fault = _Rows(), None
    try:
        for line, record in read_records(path, text, _HEADER) if text.strip() else ():
            rows.add(line, record)
    except Malformed as error:
        # The end of this text may have cut a record that takes several lines.
        is_cut = not is_whole and text.count("\n") - max(rows.lines, default=0) < _ROWS_AHEAD // 2
        fault = None if is_cut else error
    while most is not None and len(rows.lines) >= most:
        try:
            workload, last_row = _workload(path.name, rows, most)
        except _BadRow as error:
            rows, fault = rows.first(error.row), error
            continue
        if last_row <= (most + len(rows.lines)) // 2:  # the later rows are later in time too
            return workload
        break
    if fault:
        raise fault
    return _workload(path.name, rows, most)[0] if is_whole and rows.lines else None


class _BadRow(Malformed):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


@dataclass
class _Rows:
    roles: dict[str, str] = field(default_factory=dict)
    """The column name of each quantity: prompt, output, time or blocks."""
    lines: list[int] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The cells of each quantity."""

    def add(self, line: int, record: object) -> None:
        if not isinstance(record, dict):
            raise Malformed(f"line {line}: expected an object with the fields {_WANTED}")
        try:
            fields = normalized_fields(record, _bare)
        except Malformed as error:
            raise Malformed(f"line {line}: {error}") from None
        candidates = _candidates(tuple(fields))
        for role, (name, *others) in candidates.items():
            if role not in self.roles:  # the rows so far lack it
                self.roles[role], self.columns[role] = name, [""] * len(self.lines)
            for alias in others:
                if alias not in _VAGUE and fields[alias] != fields[name]:
                    raise Malformed(
                        f"line {line}: {name} and {alias} differ, and either could be the {role}. Remove one"
                    )
        for role in ("prompt", "output"):
            if role not in self.roles:
                raise Malformed(f"line {line}: the {role} length is missing. Expected the fields {_WANTED}")
        for role, cell in [(role, _cell(fields.get(name), role, line)) for role, name in self.roles.items()]:
            self.columns[role].append(cell)
        self.lines.append(line)

    def first(self, count: int) -> "_Rows":
        columns = defaultdict(list, {role: cells[:count] for role, cells in self.columns.items()})
        return _Rows(self.roles, self.lines[:count], columns)


def _cell(value: object, role: str, line: int) -> str:
    if role == "blocks" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    if not isinstance(value, str | None):
        raise Malformed(f"line {line}: the {role} cannot be {value!r:.40}")
    return (value or "").strip()


def _workload(name: str, table: _Rows, most: int | None) -> tuple[Workload, int]:
    """Returns the `most` earliest requests, and the last of the rows that they come from."""
    roles, lines, columns = table.roles, table.lines, table.columns

    def read(role: str, what: str, parse: Callable[[list[str]], T]) -> T:
        try:
            return parse(columns[role])
        except cells.BadCell as error:
            raise _BadRow(error.row, f"line {lines[error.row]}: the {what} {error}") from None

    layout, unit = _LAYOUTS.get(roles["prompt"], _PLAIN)
    if layout == "Mooncake" and roles.get("time") != "timestamp":
        layout, unit = _PLAIN
    if named := re.fullmatch(_TIME_WITH_UNIT, roles.get("time", "")):
        unit = _UNITS[named[1]]
    prompts, outputs = (read(role, f"{role} length", cells.lengths) for role in ("prompt", "output"))
    rows = np.arange(len(lines))
    ids: dict[str, int] = {}
    blocks = [re.findall(r"[^\s,;\[\]\"']+", re.sub(r"\.0\b", "", cell)) for cell in columns["blocks"]]
    times = None
    if columns["time"]:
        # Mooncake's milliseconds are whole numbers, like the lengths.
        whole = columns["prompt"] + columns["output"] + columns["time"] * (layout == "Mooncake")
        commas = cells.marks_thousands_by_points(whole)
        times = read("time", "time", lambda column: cells.seconds(column, unit, has_decimal_commas=commas))
        # Requests of one instant get an order that neither the file's nor their lengths decide.
        texts = map(repr, zip(prompts.tolist(), outputs.tolist(), blocks or [[]] * len(lines), strict=True))
        ties = np.array([zlib.crc32(text.encode()) for text in texts])
        rows = np.lexsort((outputs, prompts, ties, times))
    taken = rows[:most]
    rows = taken[outputs[taken] > 0] if layout == "BurstGPT" else taken
    workload = Workload(
        name,
        layout,
        None if times is None else times[rows] - times[rows[:1]],
        np.maximum(prompts[rows], 1),
        outputs[rows],
        [tuple(ids.setdefault(block, len(ids)) for block in blocks[row]) for row in rows] if blocks else None,
        failed=len(taken) - len(rows),
    )
    return workload, int(taken.max())
