"""Divides a request's options between its chat template and its sampling."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvfold.engine.sampling_params import OptionError, SamplingParams, check_effort, check_flag
from kvfold.models.tokenization.chats import Chat
from kvfold.utils.json_values import checked_json

MOST_TOOLS = 512
CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
)

_LONGEST_NAME = 128
_NO_PARAMETERS = {"type": "object", "properties": {}}
# With these, a request could swap the template or change what it returns.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"documents"}
_RESERVED |= {"messages", "conversations", "pinned_date"}


def split_options(prompt: object, given: Mapping[str, Any]) -> tuple[object, SamplingParams]:
    """Validate `Engine.submit`'s arguments. A list of messages comes back as a `Chat`."""
    options = {name: value for name, value in given.items() if value is not None}
    chat = {name: options.pop(name) for name in CHAT_OPTIONS if name in options}
    params = SamplingParams.of(options, also_known=CHAT_OPTIONS)
    if not (isinstance(prompt, list | tuple) and prompt and all(isinstance(item, Mapping) for item in prompt)):
        for name in chat:
            raise OptionError(name, f"{name} needs the prompt to be a list of messages.")
        return prompt, params
    for name in chat.keys() & {"parallel_tool_calls", "add_generation_prompt", "continue_final_message"}:
        check_flag(name, chat[name])
    tools, continues = _tools(chat.get("tools", ())), chat.get("continue_final_message", False)
    params = _with_tools(params, tools, chat.get("tool_choice", "auto"), chat.get("parallel_tool_calls", True))
    if continues and (chat.get("add_generation_prompt") or prompt[-1].get("role") != "assistant"):
        message = "continue_final_message needs the last message to be the assistant's, and no add_generation_prompt."
        raise OptionError("continue_final_message", message)
    if continues and params.constraint_name:
        message = f"{params.constraint_name} applies to a whole reply, so it cannot continue a final message."
        raise OptionError(params.constraint_name, message)
    messages = [
        {**message, "content": ""} if message.get("tool_calls") and message.get("content") is None else message
        for message in prompt
    ]
    shown = [{key: value for key, value in tool.items() if key != "strict"} for tool in tools]
    return Chat(
        messages, shown, template_variables(chat), chat.get("add_generation_prompt", not continues), continues
    ), params


def _tools(given: object) -> list[dict[str, Any]]:
    """Return OpenAI's tools as the name, description, parameters and strictness of each."""
    if not isinstance(given, list | tuple) or len(given) > MOST_TOOLS:
        raise OptionError("tools", f"tools must be a list of up to {MOST_TOOLS} tools.")
    checked_json(given, "tools")
    tools: dict[str, dict[str, Any]] = {}
    for number, tool in enumerate(given):
        place, kind = f"tools.{number}", tool.get("type", "function") if isinstance(tool, Mapping) else "function"
        if kind != "function":
            raise OptionError(place, f"{place} has the type {kind!r:.40}, and only functions are supported.")
        function = tool.get("function") if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name, str) or not _is_name(name):
            raise OptionError(
                place,
                f'{place} must be like {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}, with '
                f"a name of up to {_LONGEST_NAME} letters, digits and the signs _ - . : /",
            )
        if name in tools:
            raise OptionError(place, f"There are two tools with the name '{name}'.")
        description, parameters = function.get("description") or "", function.get("parameters") or _NO_PARAMETERS
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise OptionError(place, f"{place} must have a text as its description, and a JSON schema as parameters.")
        strict = bool(function.get("strict"))
        tools[name] = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return list(tools.values())


def _is_name(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and all(letter.isalnum() or letter in "_-.:/" for letter in name)


def _with_tools(params: SamplingParams, tools: list[dict[str, Any]], choice: Any, is_parallel: bool) -> SamplingParams:
    """The prompt always shows all tools, so that it stays the same. Only those that may be called go into `params`."""
    try:
        if isinstance(choice, Mapping):
            if allowed := choice.get("allowed_tools"):
                choice, chosen = allowed["mode"], allowed["tools"]
            else:
                choice, chosen, is_parallel = "required", [choice], False
            names = {tool["function"]["name"] for tool in chosen}
            for name in names - {tool["name"] for tool in tools}:
                raise OptionError("tool_choice", f"tool_choice names {name!r:.140}, which is not among the tools.")
            tools = [tool for tool in tools if tool["name"] in names]
    except (KeyError, TypeError, AttributeError):
        choice = None
    if choice not in ("auto", "none", "required"):
        forms = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        raise OptionError("tool_choice", f"tool_choice must be {forms}.")
    if choice == "required" and not tools:
        raise OptionError("tool_choice", "tool_choice requires a call, but there are no tools.")
    return params.with_tools(tools, choice, is_parallel=is_parallel)


def template_variables(chat: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `reasoning_effort` and `chat_template_kwargs` give a template."""
    variables: dict[str, Any] = {}
    if (effort := chat.get("reasoning_effort")) is not None:
        check_effort(effort)
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    given = chat.get("chat_template_kwargs", {})
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise OptionError("chat_template_kwargs", 'chat_template_kwargs must be like {"enable_thinking": false}.')
    for name in given.keys() & _RESERVED:
        raise OptionError("chat_template_kwargs", f"chat_template_kwargs cannot set {name}.")
    checked_json(given := dict(given), "chat_template_kwargs")
    return variables | given
