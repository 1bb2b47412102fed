"""Columns of lengths and of times, as spreadsheets in any country write them."""

import contextlib
import datetime
import functools
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOST_LENGTH = 10_000_000

_SPACERS = re.compile("[ _'\u2019\u00a0\u202f]")
_PLAIN = re.compile(r"[+-]?(\d{1,20}\.?\d{0,30}|\.\d{1,30})(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{2,3}})*\{mark}\d{{3}}", re.ASCII) for mark in ".,"}
_MOMENT = re.compile(
    r"(?P<date>.{6,40}?)(?:(?:,?\s+(?:at\s+)?|t)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,12})?))?"
    r"\s*(?P<half>[ap])?(?:\.?m\.?)?\s*(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?",
    re.ASCII | re.DOTALL,
)
_COMPACT = re.compile(r"^(20\d\d)([01]\d)([0-3]\d)t?([0-2]\d)([0-5]\d)(?=[0-5]\d(?:[.,]\d+)?z?$)", re.ASCII)
_NAMED_MONTHS = [
    f"{weekday}{order.format(month)} {year}"
    for weekday in ("", "%a ", "%A ")
    for month in ("%b", "%B")
    for order in ("%d {}", "{} %d")
    for year in ("%Y", "%y")
]
_DATE_ORDERS = [
    ["%Y %m %d", "%Y%m%d", *_NAMED_MONTHS],
    ["%Y %m %d", "%m %d %Y", "%m %d %y", *_NAMED_MONTHS],
    ["%Y %m %d", "%d %m %Y", "%d %m %y", *_NAMED_MONTHS],
]
_DAY_S = 86_400
_EXPORT = "Export it with the format yyyy-mm-dd hh:mm:ss.000"


class BadCell(Exception):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def _number(text: str, decimal: str) -> float | None:
    whole, mark, fraction = text.partition(decimal)
    if (other := "," if decimal == "." else ".") in whole:
        if not _GROUPED[other].fullmatch(whole):
            return None
        whole = whole.replace(other, "")
    plain = f"{whole}.{fraction}" if mark else whole
    return float(plain) if _PLAIN.fullmatch(plain) else None


def _readings(cells: Sequence[str]) -> list[NDArray[np.float64]]:
    """With a decimal point and with a decimal comma. What is no number that way is NaN."""
    if all(cell.isascii() and cell.isdigit() and len(cell) < 20 for cell in cells):
        return [np.array(cells, np.float64)] * 2
    bare = [_SPACERS.sub("", cell).replace("\u2212", "-") for cell in cells]
    return [np.array([_number(cell, decimal) for cell in bare], np.float64) for decimal in ".,"]


def _fewest_faults(faults: list[NDArray[np.bool_]]) -> list[int]:
    counts = [int(own.sum()) for own in faults]
    return [index for index, count in enumerate(counts) if count == min(counts)]


def lengths(cells: Sequence[str]) -> NDArray[np.int64]:
    readings = _readings(cells)
    faults = [~(own % 1 == 0) for own in readings]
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
    """For a column of whole numbers."""
    return any("." in cell and _GROUPED["."].fullmatch(cell) for cell in cells)


def seconds(cells: Sequence[str], unit_s: float | None, *, has_decimal_commas: bool = False) -> NDArray[np.float64]:
    """Since the earliest. Numbers are in the unit; where dates were expected, their size tells it."""
    if "" in cells:
        raise BadCell(cells.index(""), "is missing")
    if _COMPACT.match(cells[0].lower()):
        return _moments([_COMPACT.sub(r"\1-\2-\3 \4:\5:", cell.lower()) for cell in cells])
    if all(_number(_SPACERS.sub("", cells[0]), decimal) is None for decimal in ".,"):
        return _moments(cells)
    readings = _readings(cells)
    best = _fewest_faults([np.isnan(own) for own in readings])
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


@functools.lru_cache(maxsize=4096)
def _days(date: str) -> tuple[int | None, ...]:
    """The day's number under each order of month and day."""
    words = " ".join(re.sub(r"(?<=\d)(st|nd|rd|th)\b|[-/.,]", " ", date).split()).replace("sept ", "sep ")

    def read(patterns: list[str]) -> int | None:
        for pattern in patterns:
            with contextlib.suppress(ValueError):
                return datetime.datetime.strptime(words, pattern).toordinal()
        return None

    return tuple(map(read, _DATE_ORDERS))


def _moments(cells: Sequence[str]) -> NDArray[np.float64]:
    days, within = [], []
    for row, cell in enumerate(cells):
        match = _MOMENT.fullmatch(" ".join(cell.lower().split()))
        if not match or not any(own := _days(match["date"])) or (second := _time_of_day(match)) is None:
            hint = (
                f". A spreadsheet has cut off its date and hour. {_EXPORT}"
                if re.fullmatch(r"\d\d:\d\d[.,]\d", cell)
                else ""
            )
            raise BadCell(row, f"is no number, nor a date like 2023-11-16 18:15:46.68: {cell!r:.40}{hint}")
        days.append(own)
        within.append(second)
    orders = np.array(days, np.float64).T
    best = _fewest_faults([np.isnan(own) for own in orders])
    for row in np.flatnonzero(np.isnan(orders[best[0]]))[:1].tolist():
        raise BadCell(row, f"has day and month in another order than the others: {cells[row]!r:.40}")
    first, last = (orders[index] - orders[index][0] for index in (best[0], best[-1]))
    for row in np.flatnonzero(first != last)[:1].tolist():
        raise BadCell(row, f"is ambiguous: {cells[row]!r:.40} may begin with its day or its month. Write yyyy-mm-dd")
    values = (first - first.min()) * _DAY_S + np.array(within)
    if not (values % 60).any() and len(np.unique(values)) < 0.9 * len(values):
        raise BadCell(0, f"has no seconds, so each minute's requests would come at once: {cells[0]!r:.40}. {_EXPORT}")
    return np.asarray(values - values.min()).round(7)


def _time_of_day(match: re.Match[str]) -> float | None:
    hour, minute, hours, minutes = (int(match[name] or 0) for name in ("hour", "minute", "hours", "minutes"))
    second = float((match["second"] or "0").replace(",", "."))
    if hour > (12 if match["half"] else 24) or minute > 59 or second >= 61:
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p")
    zone = (60 * hours + minutes) * (-1 if match["sign"] == "-" else 1)
    return 60 * (60 * hour + minute - zone) + second
