"""Limits on JSON values that users pass as Python objects, such as schemas and tools."""

import json
from collections.abc import Mapping

from kvfold.utils.errors import InputError

MOST_DEPTH = 64


def checked_json(value: object, name: str) -> str:
    """Return a value as JSON. Raises InputError if it has no such form, or has over `MOST_DEPTH` levels."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be written as JSON: {getattr(error, 'reason', error)}.") from None
    except RecursionError:
        text = ""
    level = [value]
    for _ in range(MOST_DEPTH):
        members = (item.values() if isinstance(item, Mapping) else item for item in level if _is_container(item))
        level = [member for group in members for member in group]  # type: ignore[attr-defined]
        if not level:
            break
    if not text or any(map(_is_container, level)):
        raise InputError(f"{name} is nested too deeply: the limit is {MOST_DEPTH} levels.")
    return text


def parsed_object(given: object, name: str) -> dict[str, object]:
    """Return a JSON object that is given as a mapping or as its text."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a JSON object, not {type(value).__name__}.")
    checked_json(value := dict(value), name)
    return value


def _is_container(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)
