"""Parses the date that is pinned for a chat template. It imports no torch, so that commands can check it at once."""

import datetime

from kvfold.utils.errors import InputError


def parse_date(value: datetime.date | str | None, name: str = "date") -> datetime.date | None:
    """Return a date from a date or its ISO form. `name` is what the error calls the setting."""
    if isinstance(value, datetime.datetime):
        return value.date()
    if value is None or isinstance(value, datetime.date):
        return value
    try:
        return datetime.date.fromisoformat(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a date such as 2026-01-31, not {value!r:.40}.") from None
