"""Reads records from JSON Lines, JSON or a spreadsheet's text."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kvfold.utils.tables import Columns, Malformed, table_records

JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"


class WrittenFloat(float):
    """A JSON number that prints as it was written: the prompt 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def suffix_of(path: Path) -> str:
    """Return the file's extension in lower case, without a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_json(path: Path, text: str) -> bool:
    return suffix_of(path) in JSON_SUFFIXES or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def read_records(path: Path, text: str, columns: Columns) -> Iterator[tuple[int, object]]:
    """Yields each record with the line on which it starts. Numbers stay strings."""
    if is_json(path, text):
        yield from json_records(text, keeps_numbers=True)
        return
    for line, record in table_records(text, columns):
        if isinstance(record, Malformed):
            raise Malformed(f"line {line}: {record}")
        yield line, record


def unique_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, but raise Malformed for a repeated name, whose first value `dict` would drop."""
    fields = dict(pairs := list(pairs))
    if len(fields) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise Malformed(f"it has two fields named {name:.80}")
    return fields


def normalized_fields(record: dict[str, Any], normalize: Callable[[str], str]) -> dict[str, Any]:
    return unique_fields((normalize(name) or name, value) for name, value in record.items())


def json_records(text: str, *, keeps_numbers: bool) -> Iterator[tuple[int, object]]:
    """Yield consecutive JSON values with their line numbers, whether in an array, one a line, or indented."""
    # Numbers stay as they were written: 1.50 is not the answer 1.5.
    parse_float, parse_int = (str, str) if keeps_numbers else (WrittenFloat, int)
    decoder = json.JSONDecoder(parse_float=parse_float, parse_int=parse_int, object_pairs_hook=unique_fields)
    between = re.compile(r"[\s,\[\]\ufeff]*" if text.lstrip().startswith("[") else r"[\s,\ufeff]*")
    position, counted, line = 0, 0, 1
    while (gap := between.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise Malformed(
                f"line {line}: the record that starts here is not JSON ({error.msg.removesuffix(' at')})"
            ) from None
        except ValueError:
            raise Malformed(f"line {line}: it has a number that is too long") from None
        except RecursionError:
            raise Malformed(f"line {line}: it is nested too deeply") from None
        except Malformed as error:
            raise Malformed(f"line {line}: {error}") from None
        yield line, record
