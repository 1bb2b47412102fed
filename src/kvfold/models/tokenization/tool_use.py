"""Finds out what a chat template can do with tools, and fits a chat's earlier calls to that."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from kvfold.models.tokenization.chats import Chat, Messages
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.tool_formats import Harmony, Hermes, ToolFormat, format_in
from kvfold.utils.errors import InputError
from kvfold.utils.json_values import parsed_object

_NAME, _DESCRIPTION = "kvfold_probe", "kvfolddescription"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_VALUES = "kvfoldfirst", "kvfoldsecond"

Message = dict[str, Any]


class ToolUse:
    """It renders sample chats with calls, since a template's text does not show what it does."""

    def __init__(self, template: ChatTemplate) -> None:
        alone, one, two = (_sample(template, count) for count in range(3))
        self._takes_tools = _DESCRIPTION in alone
        self._writes_calls = _VALUES[0] in one
        self._writes_several = all(value in two for value in _VALUES)
        self._format = format_in(one, _NAME) if self._writes_calls else None
        if not self._writes_calls and Hermes.opening in alone:  # SmolLM3's asks for calls, and drops `tool_calls`
            self._format = Hermes()

    @property
    def format(self) -> ToolFormat:
        """Raises InputError if the model cannot be given tools."""
        if not self._takes_tools:
            raise InputError("This model's chat template cannot take tools. Leave them out, or choose another model.")
        if self._format is None:
            raise InputError(
                "This model's chat template takes tools, but kvfold cannot read its calls. It knows the spellings of "
                "Hermes, Qwen, Llama 3, Mistral and gpt-oss."
            )
        return self._format

    def fitted(self, chat: Chat) -> Chat:
        """Return the chat in a form of which the template leaves out no call. Raises InputError if there is none."""
        form = self.format if chat.tools or not self._writes_calls else self._format
        messages = _normalized(chat.messages, has_short_ids=form is not None and form.has_short_ids)
        if not self._writes_calls:
            messages = [_with_calls_in_content(message) for message in messages]
        elif not self._writes_several:
            messages = list(_one_call_at_a_time(messages))
        for message in messages if isinstance(form, Harmony) else ():
            # Its template refuses a call that has both.
            if "tool_calls" in message and message["content"] and message.get("reasoning_content"):
                message.update(reasoning_content=f"{message['reasoning_content']}\n\n{message['content']}", content="")
        return dataclasses.replace(chat, messages=messages)


def _sample(template: ChatTemplate, calls: int) -> str:
    messages: list[Message] = [{"role": "user", "content": "Hello"}]
    made = [_call(f"call0000{number}", _NAME, {"key": _VALUES[number]}) for number in range(calls)]
    messages += [{"role": "assistant", "content": "", "tool_calls": made}] * bool(calls)
    messages += [{"role": "tool", "content": "Done", "name": _NAME, "tool_call_id": call["id"]} for call in made]
    try:
        return template.render_chat(Chat(messages, [_TOOL]))
    except InputError:
        return ""


def _call(call_id: str, name: str, arguments: Mapping[str, Any]) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _normalized(given: Messages, *, has_short_ids: bool) -> list[Message]:
    """Copy the messages, with arguments as objects, which templates expect, and each result named after its tool."""

    def id_of(call_id: object) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:9] if has_short_ids else str(call_id or "")

    messages, names = [dict(message) for message in given], {}
    for number, message in enumerate(messages):
        calls = message.pop("tool_calls", None) or []
        for index, call in enumerate(calls if isinstance(calls, list | tuple) else [calls]):
            place = f"messages.{number}.tool_calls.{index}"
            function = call.get("function") if isinstance(call, Mapping) else None
            if message["role"] != "assistant" or not isinstance(function, Mapping) or not function.get("name"):
                raise InputError(f'{place} must be an assistant\'s {{"function": {{"name": ..., "arguments": ...}}}}.')
            arguments = parsed_object(function.get("arguments") or {}, f"{place}.function.arguments")
            names[call_id := id_of(call.get("id"))] = str(function["name"])
            message.setdefault("tool_calls", []).append(_call(call_id, names[call_id], arguments))
        if message["role"] == "tool":
            message["tool_call_id"] = call_id = id_of(message.get("tool_call_id"))
            if call_id in names:
                message.setdefault("name", names[call_id])
    return messages


def _with_calls_in_content(message: Message) -> Message:
    spelled = [Hermes.spell(**call["function"]) for call in message.pop("tool_calls", ())]
    return message | {"content": "\n".join(filter(None, [message["content"], *spelled]))}


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Turn parallel calls into a series of single calls, each followed by its result."""
    unanswered: dict[str, deque[Message]] = {}  # by id, which some clients repeat or leave out

    def alone(call: Message) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    opening: Message = {}
    for message in [*messages, {"role": ""}]:
        if message["role"] == "tool":
            answered = [waiting.popleft()] if (waiting := unanswered.get(message["tool_call_id"])) else []
        else:
            answered, unanswered = [call for calls in unanswered.values() for call in calls], {}
        for call in answered:
            yield alone(call) | opening
            opening = {}
        if len(message.get("tool_calls", ())) > 1:
            for call in message.pop("tool_calls"):
                unanswered.setdefault(call["id"], deque()).append(call)
            opening = message
        elif message["role"]:
            yield message
