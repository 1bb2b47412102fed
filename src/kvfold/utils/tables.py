"""Reads a spreadsheet's text: finds the header and the separator, and refuses what could be read in two ways."""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kvfold.utils.text import MAX_FILE_BYTES

_SEPARATORS = ",;\t|"

_NO_SEPARATOR = "\0"  # no text contains it
_FILLING = f' "{_SEPARATORS}'  # the characters of an empty row
_MOST_TITLE_LINES = 20


def normalize_name(name: str) -> str:
    """Turns `System Prompt:` into `system_prompt`."""
    return re.sub(r"[\s-]+", "_", name.strip().strip("\"'*:#\ufeff").strip().lower())


class Malformed(Exception):
    """A fault in an input file. The message says what is wrong, and the caller adds the file's name."""


class NoHeader(Malformed):
    """No line names the columns that the reader needs."""


@dataclass(frozen=True)
class Columns:
    """The columns that a reader expects, by which a table's header is recognised."""

    names: Mapping[str, Sequence[str]]
    """The accepted column names, by what the column is for."""
    are_in: Callable[[list[str]], bool]
    """Whether a list of normalised names has all the required columns."""
    description: str
    normalize: Callable[[str], str] = normalize_name
    holds_text: bool = True
    """False for a table of numbers, in which no separator can belong to a cell."""
    verbatim: Collection[str] = ()
    """The columns in which a space at either end counts, also without quotes."""

    def of(self, line: str, separator: str) -> list[str]:
        return [self.normalize(cell) for cell in line.split(separator)]


def table_records(
    text: str, columns: Columns, *, is_tsv: bool = False
) -> Iterator[tuple[int, dict[str, str] | Malformed]]:
    """Yield each row with its line number. A row that cannot be read is yielded as a Malformed.

    A column with an empty or repeated name is called `column_N`, counting from 1. A quoted cell is kept as it is, and
    any other loses its padding.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    lines = text.split("\n")
    start, separator = _find_header(lines[:_MOST_TITLE_LINES], columns)
    if separator not in lines[start]:
        separator = "\t" if is_tsv else _NO_SEPARATOR  # in a table of one column, a comma is part of the text
    rows = _rows(lines, start, separator)
    header = [columns.normalize(name) for name in next(rows)[1]]
    is_padded = f"{separator} " in lines[start].rstrip() or not columns.holds_text
    while header and not header[-1]:  # or a stray separator in a row would shift its cells unnoticed
        header.pop()
    if twice := [name for names in columns.names.values() for name in names if header.count(name) > 1]:
        raise Malformed(f"line {start + 1}: there are two columns named {twice[0]}")
    # Any title can fill two cells, but only above numbers does an empty row tell it from a row.
    if columns.holds_text or len(header) > 2 or lines[start - 1].strip(_FILLING):
        _check_titles(lines[:start], separator, len(header))
    keys: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        keys[name if name and name not in keys else f"column_{number}"] = None
    for line, cells in rows:
        # Files that were joined repeat their header. In a single column, its word may as well be a row.
        is_header = len(cells) >= len(header) > 1 and all(map(operator.eq, map(columns.normalize, cells), header))
        if any(cell.strip() for cell in cells[len(header) :]):
            remedy = f"Put quotes around text that contains {separator!r}"
            yield line, Malformed(f"it has {len(cells)} cells, and the header {len(header)}. {remedy}")
        elif is_header or not "".join(cells).strip():
            continue
        elif not is_padded and (place := _doubtful_cell(cells, header, separator, columns)):
            doubt = f"it is ambiguous whether {cells[place].strip()!r:.40} is its {list(keys)[place]}, or goes on from"
            remedy = f"Put quotes around text that contains {separator!r}, or remove the space after it"
            yield line, Malformed(f"{doubt} the cell before. {remedy}")
        else:
            pairs = zip(keys, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield line, {key: _text_of(cell, is_padded, key in columns.verbatim) for key, cell in pairs}


class _Quoted(str):
    """A cell that was in quotes."""


def _text_of(cell: str, is_padded: bool, is_verbatim: bool) -> str:
    if isinstance(cell, _Quoted):
        return str(cell)
    if is_padded or not cell.strip():
        return cell.strip()
    # CSV writers do not quote indentation, and people put one space after a separator.
    return cell if is_verbatim else cell.rstrip() if cell.startswith(("  ", "\t")) else cell.strip()


def _doubtful_cell(cells: list[str], header: list[str], separator: str, columns: Columns) -> int | None:
    """Return the index of a cell that may continue the previous cell's sentence, if both readings are valid rows."""
    for place, (before, cell) in enumerate(itertools.pairwise(cells), 1) if separator in ",;" else ():
        is_bare = not isinstance(before, _Quoted) and not isinstance(cell, _Quoted)
        if is_bare and before.strip() and re.match(r" \S", cell):
            joined = zip(header, cells[:place] + cells[place + 1 :], strict=False)
            if columns.are_in([name for name, text in joined if text.strip()]):
                return place
    return None


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str]:
    """Return the index of the header line, and its separator. Raises NoHeader."""
    filled = [(index, line) for index, line in enumerate(lines) if line.strip(_FILLING)]
    separators = [
        next((mark for mark in _SEPARATORS if columns.are_in(columns.of(line, mark))), None) for _, line in filled
    ] + [None]
    known = {name for names in columns.names.values() for name in names}

    def known_count(place: int) -> int:
        mark = separators[place]
        return len(known.intersection(columns.of(filled[place][1], mark))) if mark else 0

    for place, separator in enumerate(separators):
        # A title such as "Prompt" names a column too, but the line below it names more.
        if separator and not known_count(place) == 1 < known_count(place + 1):
            return filled[place][0], separator
    raise NoHeader(f"line 1: none of the first {_MOST_TITLE_LINES} lines names the columns {columns.description}")


def _check_titles(lines: list[str], separator: str, width: int) -> None:
    """Refuses a line above the header that could be one of the rows."""
    for number, line in enumerate(lines, 1):
        # A separator with a space after it is a title's punctuation.
        cells = re.split(rf"{re.escape(separator)}(?! )", re.sub(r'"[^"]+"', "text", line))
        is_row = line.strip(_FILLING) and sum(bool(cell.strip()) for cell in cells) >= width
        if is_row and not line.startswith(("#", "sep=")):
            raise Malformed(
                f"line {number}: it looks like a row, but line {len(lines) + 1} looks like the header, which is "
                "ambiguous. Put the header first, or begin this line with # if it is a title"
            )


def _rows(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    if separator != "\t":
        return _quoted_rows(lines, start, separator)
    # Spreadsheets quote tab-separated cells, and most programs do not.
    try:
        return iter(list(_quoted_rows(lines, start, separator)))
    except _BadQuote:
        rows = [(number, line.split("\t")) for number, line in enumerate(lines[start:], start + 1) if line.strip()]
        if any(len(cells) != len(rows[0][1]) for _, cells in rows):
            raise
        return iter(rows)


class _BadQuote(Malformed):
    pass


def _quoted_rows(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    source = (f"{line}\n" for line in itertools.islice(lines, start, None))
    reader, begin, width = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True), start, 0
    try:
        for cells in reader:
            end, width = start + reader.line_num, width or len(cells)
            if end - begin > 1 and _could_be_rows(lines[begin:end], separator, width):
                raise Malformed(
                    f"line {begin + 1}: it is ambiguous whether the quotes here and on line {end} enclose one cell of "
                    "several lines, or belong to the text of separate rows. Save the file as JSON Lines, or as CSV "
                    "from a spreadsheet"
                )
            yield begin + 1, _as_written(cells, "\n".join(lines[begin:end]), separator)
            begin = end
    except csv.Error:
        raise _BadQuote(
            f"line {begin + 1}: a quote is not closed, or is followed by more text. Put quotes around the "
            "whole cell, and double those inside it"
        ) from None


def _as_written(cells: list[str], record: str, separator: str) -> list[str]:
    """Restores what `csv` forgets: which cells had quotes, and the spaces before the others."""
    if '"' not in record:
        return record.split(separator)
    restored, position = [], 0
    for cell in cells:
        start = position
        while record.startswith(" ", position):
            position += 1
        is_quoted = record.startswith('"', position)
        position += len(cell) + (cell.count('"') + 2) * is_quoted
        restored.append(_Quoted(cell) if is_quoted else record[start:position])
        position += 1
    return restored


def _could_be_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether the lines of one quoted record are also plausible as a row each."""
    rows = [line.split(separator) for line in lines if line.strip()]
    if any('""' in line for line in lines) or not all(min(width, 2) <= len(cells) <= width for cells in rows):
        return False
    if separator == "\t":
        return True
    # CSV has a standard for quotes, so only row numbers that count on speak against it.
    numbers = [int(match[1]) for cells in rows if (match := re.fullmatch(r"\D{0,20}(\d{1,9})", cells[0]))]
    return width > 1 and len(numbers) == len(rows) and numbers == [*range(numbers[0], numbers[0] + len(rows))]
