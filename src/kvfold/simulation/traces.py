"""Reads published traces of requests, and tells them apart by their columns."""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

import numpy as np

from kvfold.errors import InputError
from kvfold.records import Columns, Malformed, read_records
from kvfold.simulation import cells
from kvfold.simulation.workload import Workload
from kvfold.text import read_text

MAX_TRACE_BYTES = 256 << 20

# By the prompt's column: whose layout it is, and the unit of its times. Azure's are dates.
_LAYOUTS = {
    "contexttokens": ("Azure", None),
    "numprefilltokens": ("Vidur", 1.0),
    "requesttokens": ("BurstGPT", 1.0),
    "inputlength": ("Mooncake", 0.001),
}
_PLAIN = "plain", 1.0
_NAMES = {
    "prompt": (*_LAYOUTS, "prompttokens", "inputtokens", "promptlength", "promptlen", "inputlen", "prompt", "input"),
    "output": (
        *("generatedtokens", "numdecodetokens", "responsetokens", "outputlength", "outputtokens"),
        *("completiontokens", "outputlen", "output"),
    ),
    "time": ("timestamp", "arrivedat", "arrivaltime", "arrival", "time"),
    "blocks": ("hashids",),
}
_WANTED = "of a prompt's and a reply's length, such as prompt_tokens and output_tokens"

T = TypeVar("T")


@functools.lru_cache(maxsize=256)
def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _roles(names: Collection[str]) -> dict[str, str]:
    found = {role: next((name for name in known if name in names), None) for role, known in _NAMES.items()}
    return {role: name for role, name in found.items() if name}


def read_trace(path: Path, most: int | None = None) -> Workload:
    """The `most` earliest requests."""
    try:
        return _workload(path.name, *_columns(path), most)
    except Malformed as error:
        raise InputError(f"{path}, {error}.") from None


def _columns(path: Path) -> tuple[dict[str, str], list[int], dict[str, list[str]]]:
    """The name of each role's column, each record's line, and the cells by role."""
    text = read_text(path, limit=MAX_TRACE_BYTES, unpacks=True)
    header = Columns(_NAMES, lambda names: _roles(names).keys() >= {"prompt", "output"}, _WANTED, _bare)
    lines: list[int] = []
    columns: dict[str, list[str]] = defaultdict(list)
    roles: dict[str, str] = {}
    for line, record in read_records(path, text, header):
        if not isinstance(record, dict):
            raise Malformed(f"line {line}: expected an object with the fields {_WANTED}")
        fields = {_bare(name): value for name, value in record.items()}
        if not roles or ("blocks" not in roles and "hashids" in fields):
            roles = _roles(fields) | roles
            columns["blocks"] = [""] * len(lines) if "blocks" in roles else []
        for role in ("prompt", "output"):
            if role not in roles:
                raise Malformed(f"line {line}: the {role} length is missing. Expected the fields {_WANTED}")
        for role, name in roles.items():
            columns[role].append(_cell(fields.get(name), role, line))
        lines.append(line)
    if not lines:
        raise InputError(f"{path} has no requests in it.")
    return roles, lines, columns


def _cell(value: object, role: str, line: int) -> str:
    if role == "blocks" and isinstance(value, list) and all(isinstance(own, str) for own in value):
        return " ".join(value)
    if not isinstance(value, str | None):
        raise Malformed(f"line {line}: the {role} cannot be {value!r:.40}")
    return (value or "").strip()


def _workload(
    name: str, roles: dict[str, str], lines: list[int], columns: dict[str, list[str]], most: int | None
) -> Workload:
    def read(role: str, what: str, parse: Callable[[list[str]], T]) -> T:
        try:
            return parse(columns[role])
        except cells.BadCell as error:
            raise Malformed(f"line {lines[error.row]}: the {what} {error}") from None

    layout, unit = _LAYOUTS.get(roles["prompt"], _PLAIN)
    if layout == "Mooncake" and roles.get("time") != "timestamp":
        layout, unit = _PLAIN
    prompts, outputs = (read(role, f"{role} length", cells.lengths) for role in ("prompt", "output"))
    rows = np.arange(len(lines))
    ids: dict[str, int] = {}
    blocks = [re.findall(r"[^\s,;\[\]\"']+", cell) for cell in columns["blocks"]]
    times = None
    if columns["time"]:
        # Mooncake's milliseconds are whole numbers, like the lengths.
        whole = columns["prompt"] + columns["output"] + columns["time"] * (layout == "Mooncake")
        commas = cells.marks_thousands_by_points(whole)
        times = read("time", "time", lambda own: cells.seconds(own, unit, has_decimal_commas=commas))
        # Requests of one instant get an order that neither the file's nor their lengths decide.
        texts = map(repr, zip(prompts.tolist(), outputs.tolist(), blocks or [[]] * len(lines), strict=True))
        ties = np.array([zlib.crc32(text.encode()) for text in texts])
        rows = np.lexsort((outputs, prompts, ties, times))
    taken = rows[:most]
    rows = taken[outputs[taken] > 0] if layout == "BurstGPT" else taken
    return Workload(
        name,
        layout,
        None if times is None else times[rows] - times[rows[:1]],
        np.maximum(prompts[rows], 1),
        outputs[rows],
        [tuple(ids.setdefault(own, len(ids)) for own in blocks[row]) for row in rows] if blocks else None,
        failed=len(taken) - len(rows),
    )
