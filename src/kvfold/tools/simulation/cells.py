"""Parses a trace's columns of lengths and of times, as spreadsheets in any country write them."""

import contextlib
import datetime
import math
import re
from collections.abc import Sequence

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

MOST_LENGTH = 10_000_000

_SPACERS = re.compile("[ _'\u2019\u00a0\u202f]")
_PLAIN = re.compile(r"[+-]?(\d{1,20}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}", re.ASCII) for mark in ".,"}
_COMPACT = re.compile(r"^(20\d\d)([01]\d)([0-3]\d)t?([0-2]\d)([0-5]\d)(?=[0-5]\d(?:[.,]\d+)?z?$)", re.ASCII | re.I)
_DAY_AND_MONTH = re.compile(r"(?<![\w:./-])(\d\d?)[-/. ]+\d\d?[-/. ]+\d", re.ASCII)  # as numbers, in either order
_NO_DATE = datetime.datetime(1, 1, 1)
_DAY_S = 86_400
_EXPORT = "Export it with the format yyyy-mm-dd hh:mm:ss.000"


class BadCell(Exception):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _number(text: str, decimal: str) -> float | None:
    whole, mark, fraction = text.partition(decimal)
    if (thousands := "," if decimal == "." else ".") in whole:
        if not _GROUPED[thousands].fullmatch(whole):
            return None
        whole = whole.replace(thousands, "")
    plain = f"{whole}.{fraction}" if mark else whole
    return float(plain) if _PLAIN.fullmatch(plain) else None


def _readings(cells: Sequence[str]) -> list[NDArray[np.float64]]:
    """Return the cells' values with a decimal point and with a decimal comma. An invalid reading is NaN."""
    if all(cell.isascii() and cell.isdigit() and len(cell) < 20 for cell in cells):
        return [np.array(cells, np.float64)] * 2
    bare = [_SPACERS.sub("", cell).replace("\u2212", "-") for cell in cells]
    return [np.array([_number(cell, decimal) for cell in bare], np.float64) for decimal in ".,"]


def _fewest_faults(faults: list[NDArray[np.bool_]]) -> list[int]:
    """Return the indices of the readings that have the fewest invalid cells."""
    counts = [int(fault.sum()) for fault in faults]
    return [index for index, count in enumerate(counts) if count == min(counts)]


def lengths(cells: Sequence[str]) -> NDArray[np.int64]:
    readings = _readings(cells)
    faults = [~(reading % 1 == 0) for reading in readings]
    best = _fewest_faults(faults)
    # Where only thousands have a mark, as in 374 and 1.000, it is no decimal point.
    values = max((readings[index] for index in best), key=np.nansum)
    for row in np.flatnonzero(~(values % 1 == 0) | (values < 0) | (values > MOST_LENGTH))[:1].tolist():
        if not cells[row]:
            raise BadCell(row, "is missing")
        problem = "is negative" if values[row] < 0 else f"is not a whole number from 0 to {MOST_LENGTH:,}"
        raise BadCell(row, f"{problem}: {cells[row]!r:.40}")
    if all(re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell) for cell in cells):
        raise BadCell(0, f"is ambiguous: {cells[0]!r} may have decimals or thousands. Write it without the mark")
    return values.astype(np.int64)


def marks_thousands_by_points(cells: Sequence[str]) -> bool:
    """Whether a column of whole numbers has cells such as 1.000."""
    return any("." in cell and _GROUPED["."].fullmatch(cell) for cell in cells)


def seconds(cells: Sequence[str], unit_s: float | None, *, has_decimal_commas: bool = False) -> NDArray[np.float64]:
    """Return each time's seconds since the earliest. Numbers are in `unit_s`, unless their size shows another."""
    if "" in cells:
        raise BadCell(cells.index(""), "is missing")
    if _COMPACT.match(cells[0]):
        return _moments([_COMPACT.sub(r"\1-\2-\3 \4:\5:", cell) for cell in cells])
    if all(_number(_SPACERS.sub("", cells[0]), decimal) is None for decimal in ".,"):
        return _moments(cells)
    readings = _readings(cells)
    best = _fewest_faults([np.isnan(reading) for reading in readings])
    best = best[-1:] if has_decimal_commas else best
    values = readings[best[0]]
    for row in np.flatnonzero(np.isnan(values) | (np.abs(values) > 1e19))[:1].tolist():
        raise BadCell(row, f"is not a number like the others: {cells[row]!r:.40}")
    if (differing := np.flatnonzero(values != readings[best[-1]])).size and "," in cells[row := int(differing[0])]:
        raise BadCell(row, f"is ambiguous: the comma in {cells[row]!r} may mark decimals or thousands. Use a point")
    return np.asarray((values - values.min()) * _unit(values, unit_s)).round(7)


def _unit(values: NDArray[np.float64], unit_s: float | None) -> float:
    least = float(values.min())
    if unit_s is None and 36_526 < least < 73_051 and values.max() - least < 400:  # a spreadsheet's days, 2000 to 2100
        return _DAY_S
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if least * unit > 9e8), unit_s or 1)  # since 1970


def _utc_offset(name: str | None, offset: int | None) -> int:
    if name and offset is None:
        raise ValueError("the abbreviations of time zones are ambiguous")
    return offset or 0


def _timestamps(cell: str) -> list[float]:
    """Return the seconds since 1970 with the month first and with the day first. An impossible reading is NaN."""
    with contextlib.suppress(ValueError):  # published traces have millions of these, and dateutil is far slower
        moment = datetime.datetime.fromisoformat(cell)
        return [moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()] * 2
    cell = re.sub(r"(?i)(gmt|utc)(?=[+-])", "", cell)  # dateutil would read GMT+1 as POSIX does: an hour behind
    numeric, readings = _DAY_AND_MONTH.search(cell), [math.nan, math.nan]
    for is_day_first in (False, True) if numeric else (False,):
        with contextlib.suppress(ValueError, ArithmeticError):
            moment = parser.parse(cell, default=_NO_DATE, dayfirst=is_day_first, tzinfos=_utc_offset)
            # dateutil fills in a missing date, and changes the order where only the other is possible.
            is_as_asked = not numeric or int(numeric[1]) == (moment.day if is_day_first else moment.month)
            if moment.year != _NO_DATE.year and is_as_asked:
                readings[is_day_first] = moment.timestamp()
    return readings if numeric else readings[:1] * 2


def _moments(cells: Sequence[str]) -> NDArray[np.float64]:
    """Return each date's seconds since the earliest. The whole column must have one order of day and month."""
    orders = np.array(list(map(_timestamps, cells))).T
    for row in np.flatnonzero(np.isnan(orders).all(axis=0))[:1].tolist():
        is_cut = re.fullmatch(r"\d\d:\d\d[.,]\d", cells[row])
        hint = f". A spreadsheet has cut off its date and hour. {_EXPORT}" if is_cut else ""
        raise BadCell(row, f"is no number, nor a date like 2023-11-16 18:15:46.68: {cells[row]!r:.40}{hint}")
    best = _fewest_faults(list(np.isnan(orders)))
    for row in np.flatnonzero(np.isnan(orders[best[0]]))[:1].tolist():
        raise BadCell(row, f"has day and month in another order than the others: {cells[row]!r:.40}")
    values = orders[best[0]]
    shifts = (values - orders[best[-1]]).round()
    for row in np.flatnonzero(shifts != shifts[0])[:1].tolist():
        raise BadCell(row, f"is ambiguous: {cells[row]!r:.40} may begin with its day or its month. Write yyyy-mm-dd")
    if not (values % 60).any() and len(np.unique(values)) < 0.9 * len(values):
        raise BadCell(0, f"has no seconds, so each minute's requests would come at once: {cells[0]!r:.40}. {_EXPORT}")
    return np.asarray(values - values.min()).round(6)
