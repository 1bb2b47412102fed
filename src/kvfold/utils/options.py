"""Parses `name(key=value, ...)`, the form of a recipe's methods and of scheduling policies."""

import re
from collections.abc import Sequence

from kvfold.utils.errors import Error, suggest

_CALL = re.compile(r"([\w-]{1,80})\s*(?:\(([^()]{0,1000})\))?", re.ASCII)
_OPTION = re.compile(r"([a-z_]\w*)\s*=\s*([^=]+)", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d+", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)


def split_call(text: str) -> tuple[str, str] | None:
    """Return the name and the unparsed arguments of `name` or `name(arguments)`, or None for any other text."""
    match = _CALL.fullmatch(text)
    return (match[1], match[2] or "") if match else None


def parse_options(name: str, arguments: str, known: Sequence[str], error: type[Error]) -> dict[str, object]:
    """Parse `key=value, ...` into numbers, booleans and strings. Raises `error` for a key that is not `known`."""
    options: dict[str, object] = {}
    for argument in filter(None, map(str.strip, arguments.split(","))):
        if not known:
            raise error(f"{name} takes no options, but was given {argument!r}.")
        option = _OPTION.fullmatch(argument)
        if not option:
            raise error(f"{name}: write {argument!r} as key=value, with a key from: {', '.join(known)}.")
        key, value = option.groups()
        if key not in known:
            raise error(f"{name} has no option '{key}'. {suggest(key, known)}")
        if key in options:
            raise error(f"{name}: {key} is given twice.")
        options[key] = _parse_value(value)
    return options


def _parse_value(text: str) -> object:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return {"true": True, "false": False}.get(text, text)
