"""Makes a chat request's body of a plain record: a table's row, or a JSON object without a `body`. No torch."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

from kvfold.utils.records import WrittenFloat
from kvfold.utils.tables import Columns, Malformed, normalize_name

ID_NAMES = "custom_id", "id"

_SYSTEM = "system", "system_prompt", "system_message"
_DOCUMENTS = "context", "document", "passage"
# In the order in which they make up the user's message.
_USER = "instruction", *_DOCUMENTS, "text", "prompt", "user_prompt", "input", "question", "query"
_ASKING = tuple(name for name in _USER if name not in _DOCUMENTS)
_OPTIONS = (
    *("max_tokens", "max_completion_tokens", "min_tokens", "n", "seed", "stop", "ignore_eos", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logprobs", "top_logprobs", "response_format", "json_schema", "guided_regex", "guided_choice", "guided_grammar"),
    *("tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
)
_ANSWERS = "answer", "answers", "output", "response", "target", "label"
_NAMES = {"id": ID_NAMES, "system": _SYSTEM, "user": _USER, "messages": ("messages",), "options": _OPTIONS}
_KNOWN = {name for names in _NAMES.values() for name in names}


def has_prompt(names: Collection[str]) -> bool:
    return any(name in names for name in (*_ASKING, "messages"))


COLUMNS = Columns(_NAMES, has_prompt, "prompt, and perhaps id and system", verbatim=("stop", "guided_regex"))


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def unused_names(fields: dict[str, Any]) -> list[str]:
    """Return the fields that hold data which neither `body_of` nor the request's id would use."""
    unused = [name for name, value in fields.items() if name not in _KNOWN and not is_blank(value)]
    ids = [fields.get(name) for name in ID_NAMES]
    return unused + ["id"] * (not any(map(is_blank, ids)) and str(ids[0]) != str(ids[1]))


def parsed_cells(row: dict[str, str]) -> dict[str, Any]:
    """Parse the cells of options and of `messages` as JSON. Invalid JSON stays text, for the body's validation."""
    fields: dict[str, Any] = {}
    for name, cell in row.items():
        fields[name], cell = cell.strip() if name in (*ID_NAMES, "messages") else cell, cell.strip()
        if name in ("guided_regex", "guided_grammar") or (name == "stop" and not cell.startswith("[")):
            continue
        if name in _OPTIONS:
            fields[name] = cell
        if name.endswith("_tokens") and re.fullmatch(r"[1-9]\d{0,2}([.,\s']\d{3})+", cell):
            cell = re.sub(r"\D", "", cell)  # a count has no decimals, so these mark thousands
        if name in _OPTIONS or name == "messages":
            # Spreadsheets write TRUE, 0,7 and, in a column with gaps, 20.0.
            number = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", cell.lower()).removesuffix(".0")
            with contextlib.suppress(ValueError, RecursionError):
                fields[name] = json.loads(cell if cell.startswith(("[", "{")) else number)
    return fields


def body_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Build a chat body. The texts of one role are joined by empty lines, and go before and after any `messages`."""
    system, user = (_joined(fields, names) for names in (_SYSTEM, _USER))
    messages = [] if is_blank(fields.get("messages")) else fields["messages"]
    if not isinstance(messages, list):
        raise Malformed('its messages must be a JSON list like [{"role": "user", "content": "..."}]')
    first = [{"role": "system", "content": system}] if system else []
    last = [{"role": "user", "content": user}] if user else []
    if not messages and not _joined(fields, _ASKING):
        raise Malformed("its prompt is empty")
    options = {name: fields[name] for name in _OPTIONS if fields.get(name) not in (None, "")}
    return options | {"messages": first + messages + last}


def _joined(fields: dict[str, Any], names: tuple[str, ...]) -> str:
    texts = {name: fields[name] for name in names if not is_blank(fields.get(name))}
    for name, text in texts.items():
        if type(text) not in (str, int, WrittenFloat):
            raise Malformed(f"its {name} must be text, not a {type(text).__name__}")
    return "\n\n".join(map(str, texts.values()))


def looks_like_header(line: str) -> bool:
    """Whether a file of any name begins as a table does: with several names, of which one is a prompt's."""
    names = [name for cell in re.split(r"[,;\t|]", line) if (name := normalize_name(cell))]
    if not has_prompt(names) or len(names) < 2:
        return False
    # In a sentence, a space follows the comma.
    are_names = all(re.fullmatch(r"[^\W_]+(_[^\W_]+){0,2}", name) for name in names) and not re.search("[,;] ", line)
    return are_names or len({*_KNOWN, *_ANSWERS}.intersection(names)) > 1
