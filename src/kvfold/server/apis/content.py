"""Reads the parts of a body that the three APIs spell alike: message content, tools and response formats."""

from collections.abc import Mapping
from typing import Any

from kvfold.engine.sampling_params import OptionError
from kvfold.server.apis.base import Context, Json

_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text")
_TEXT_KEYS |= {"refusal": "refusal"}
# Claude Code begins its system prompt with such a block. It changes with each request, and would spoil every prefix.
_BILLING_HEADER = "x-anthropic-billing-header:"
_MEDIA_FIELDS = {"images", "image", "image_url", "audio", "video", "videos", "file", "files", "attachments"}
_MEDIA_FIELDS |= {"documents", "function_call", "parts", "experimental_attachments"}


def text_of(content: object, place: str) -> str:
    """Return the text of a string or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise OptionError(place, f"{place} must be a text or a list of parts.")
    return "\n".join(_text_of_part(part, place) for part in content)


def system_text_of(content: object, place: str) -> str:
    text = text_of(content, place)
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING_HEADER) else text


def _text_of_part(part: object, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and isinstance(text := part.get(_TEXT_KEYS.get(str(kind))), str):
        check_no_media(part, place)
        return text
    raise OptionError(place, f"{place} has a part of type {kind!r:.40}, and only text is supported.")


def check_no_media(fields: Mapping[str, Any], place: str) -> None:
    for name in filter(fields.get, _MEDIA_FIELDS):
        field = f"{place}.{name}"
        raise OptionError(field, f"{field} is not supported, so the model would not see it. Remove it, or send text.")


def nested_tool(tool: Json) -> Json:
    """Turn a tool or a tool choice that has its name at the top into the form of chat completions."""
    return {"type": tool.get("type") or "function", "function": tool}


def format_options(response_format: Json | None, place: str) -> Json:
    """Return the constraint that a `response_format` asks for."""
    if not response_format or (kind := response_format.get("type")) == "text":
        return {}
    if kind not in ("json_object", "json_schema"):
        raise OptionError(place, f"The type of {place} must be text, json_object or json_schema, not {kind!r:.40}.")
    nested = response_format.get("json_schema")
    schema = (nested if isinstance(nested, dict) else response_format).get("schema")
    if schema is None and kind == "json_schema":
        raise OptionError(place, f"{place} has the type json_schema, but no schema.")
    return {"json_schema": {"type": "object"} if schema is None else schema}


def effort_of(given: object, context: Context) -> object:
    return context.reasoning_effort if given is None else given
