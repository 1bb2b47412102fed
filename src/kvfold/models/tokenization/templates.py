"""Finds a checkpoint's chat template, and renders it with a date of the caller's choice."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from transformers import PreTrainedTokenizerBase

from kvfold.models.tokenization.chats import Chat, Messages
from kvfold.models.tokenization.vocabulary import is_mistral_common
from kvfold.utils.errors import InputError
from kvfold.utils.text import read_text

# A processor reads its template from these files, in this order. A tokenizer reads neither.
_PROCESSOR_FILES = "processor_config.json", "chat_template.json"
_PLACEHOLDER = "kvfoldplaceholder"
_DIRECTIVES = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjmMprRSTuUVwWxXyYzZ"] + [f"%-{letter}" for letter in "dHIjmM"]
# transformers passes no functions to a template, so a macro shadows its `strftime_now`.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set state = namespace(text=part) %}"
    "{% for directive, value in pinned_date.items() %}{% set state.text = state.text.replace(directive, value) %}"
    "{% endfor %}{{ state.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class ChatTemplate:
    """A tokenizer's chat format. Without a `date`, a template that asks for one gets today's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime.date | None = None) -> None:
        self._tokenizer, self.date = tokenizer, date
        self.is_mistral_common = is_mistral_common(tokenizer)
        self._named = {} if self.is_mistral_common else _find_templates(tokenizer)
        only = next(iter(self._named.values())) if len(self._named) == 1 else ""
        self.source: str = self._named.get("default", only)
        """The Jinja text, if there is one."""
        self.tool_source: str = self._named.get("tool_use", self.source)
        """The one for a chat with tools."""
        self._dropped: dict[tuple[str, bool], bool] = {}

    @property
    def exists(self) -> bool:
        return self.is_mistral_common or bool(self._named)

    @property
    def uses_date(self) -> bool:
        return "strftime_now" in self.source + self.tool_source

    def render(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        return self.render_chat(Chat(messages, (), variables, add_generation_prompt))

    def render_chat(self, chat: Chat) -> str:
        """Return the text of a chat. Encoding it as it is would turn what users wrote into control tokens."""
        if self.is_mistral_common:
            return str(self._tokenizer.decode(self.encode_with_mistral_common(chat)))
        source, variables = self.tool_source if chat.tools else self.source, dict(chat.variables)
        if not source:
            raise InputError(
                f"The model has the chat templates {', '.join(sorted(self._named))}, and none is the default. "
                "Save the one to use as chat_template.jinja in its folder."
            )
        if chat.tools and "xml_tools" in source:  # SmolLM3's first template knows no other name for them
            variables.setdefault("xml_tools", _wrapped(chat.tools))
        if self.date:
            source = _PINNED_CLOCK + source
            variables["pinned_date"] = {directive: self.date.strftime(directive) for directive in _DIRECTIVES}
            variables.setdefault("date_string", self.date.strftime("%d %b %Y"))  # Llama 3's name and format
        return str(self._apply(chat, chat_template=source, tokenize=False, **variables))

    def check_roles(self, messages: Messages) -> None:
        """Refuses a message that the template would leave out, as many do with roles that they do not know."""
        places = ((message["role"], index == 0) for index, message in enumerate(messages) if message["content"])
        for role, is_first in dict.fromkeys(places):
            if role == "assistant":  # a template may rewrite earlier replies on purpose
                continue
            if (role, is_first) not in self._dropped:
                self._dropped[role, is_first] = self._drops(role, is_first)
            if self._dropped[role, is_first]:
                where = "" if is_first else " after the first message"
                raise InputError(
                    f"The model's chat template leaves out the role {role!r:.40}{where}. Put that text into a user's "
                    "message."
                )

    def _drops(self, role: str, is_first: bool) -> bool:
        before = [] if is_first or role == "user" else ["user", "assistant"]
        earlier = [{"role": name, "content": "Hello"} for name in before]
        later = [] if role in ("user", "tool") else [{"role": "user", "content": "Hello"}]
        try:
            return len({self.render([*earlier, {"role": role, "content": text}, *later]) for text in "ab"}) == 1
        except InputError:  # the real chat may suit it better, and is refused if not
            return False

    def encode_with_mistral_common(self, chat: Chat) -> list[int]:
        """Encode a chat with mistral-common, which never turns a message's text into control tokens."""
        return list(self._apply(chat, return_dict=False))

    def _apply(self, chat: Chat, /, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                [dict(message) for message in chat.messages],
                tools=_wrapped(chat.tools) or None,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **options,
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is the checkpoint's code, and can raise anything
            raise InputError(f"The model's chat template refuses this conversation: {error!s:.500}") from error

    def samples(self) -> Iterator[str]:
        """Short chats with each role that the template takes, which show the tokens that it writes."""
        for roles in ("user assistant user", "system user", "user assistant tool") if self.source else ():
            with contextlib.suppress(InputError):
                yield self.render([{"role": role, "content": _PLACEHOLDER} for role in roles.split()])

    def after_reply(self) -> str:
        """Return what the template writes after an assistant's last message, or "" if that cannot be told."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            return self.render(chat, add_generation_prompt=False).partition(_PLACEHOLDER)[2] if self.source else ""
        except InputError:
            return ""

    def around_user_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ids before the text of a chat's only message, and those between that text and the reply."""
        if self.is_mistral_common:
            chats = (Chat([{"role": "user", "content": text}]) for text in "ab")
            with_a, with_b = map(self.encode_with_mistral_common, chats)
            place = next(place for place, token in enumerate(with_a) if token != with_b[place])
            return tuple(with_a[:place]), tuple(with_a[place + 1 :])
        opening, closing = "", "\n"
        if self.source:
            text = self.render([{"role": "user", "content": _PLACEHOLDER}], enable_thinking=False)
            opening, _, closing = text.partition(_PLACEHOLDER)
        first, last = (tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in (opening, closing))
        return first, last


def _wrapped(tools: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [{"type": "function", "function": dict(tool)} for tool in tools]


def adopt_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives a tokenizer that has no template the one of its checkpoint's processor."""
    if not tokenizer.chat_template and (source := ChatTemplate(tokenizer).source):
        tokenizer.chat_template = source


def _find_templates(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    if tokenizer.chat_template:
        return _by_name(tokenizer.chat_template)
    for file in _PROCESSOR_FILES:
        if path := _checkpoint_file(str(tokenizer.name_or_path), file):
            text = read_text(path)
            try:
                if templates := json.loads(text).get("chat_template"):
                    return _by_name(templates)
            except (ValueError, AttributeError, TypeError, KeyError, RecursionError):
                raise InputError(f'{path} is damaged: it must be like {{"chat_template": "..."}}.') from None
    return {}


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    pairs = templates.items() if isinstance(templates, dict) else [(t["name"], t["template"]) for t in templates]
    return {str(name): str(source) for name, source in pairs}


def _checkpoint_file(name: str, file: str) -> Path | None:
    if name and os.path.isdir(name):
        return path if (path := Path(name, file)).is_file() else None
    try:
        # Only a tokenizer that came from the hub is worth a request to it.
        is_from_hub = name and isinstance(try_to_load_from_cache(name, "tokenizer_config.json"), str)
        return Path(hf_hub_download(name, file)) if is_from_hub else None
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
        return None
