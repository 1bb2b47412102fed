"""The fields of a chat message that a template may ignore."""

from collections.abc import Iterator, Mapping
from typing import Any

# What clients send back with an earlier reply, or keep for themselves. None of it is for the model.
_NOTES = {"id", "type", "index", "status", "timestamp", "created_at", "metadata", "cache_control"}
_NOTES |= {"annotations", "refusal", "parsed", "provider_specific_fields", "reasoning_details", "thinking_blocks"}

REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
"""DeepSeek's, vLLM's and Ollama's names for a message's reasoning."""


def fields_with_content(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the fields that are neither empty nor clients' notes."""
    for name, value in fields.items():
        is_empty = isinstance(value, bool | str | list | tuple | dict | None) and not value
        if not is_empty and name not in _NOTES:
            yield name
