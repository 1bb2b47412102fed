"""A chat's messages in a file, so that it can go on in another process."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from kvfold.errors import InputError
from kvfold.places import replacing
from kvfold.text import read_text

VERSION = 1

Message = dict[str, str]


@dataclass(frozen=True)
class History:
    messages: list[Message] = field(default_factory=list)
    dropped: int = 0
    """How many of them, after any system message, no longer fit in the model's context."""

    @property
    def opening(self) -> list[Message]:
        return self.messages[:1] if self.messages and self.messages[0]["role"] == "system" else []

    @property
    def dropped_text(self) -> str | None:
        messages = self.messages[len(self.opening) :][: self.dropped]
        return json.dumps([[message["role"], message["content"]] for message in messages]) if messages else None

    @property
    def in_context(self) -> list[Message]:
        return self.opening + self.messages[len(self.opening) + self.dropped :]


def read_history(path: Path) -> History | None:
    """None if there is no such file yet, or an empty one."""
    if not os.path.exists(path) or (path.is_file() and not path.stat().st_size):
        return None
    text = read_text(path)
    try:
        stored = json.loads(text)
        is_ours, version = stored["format"] == "kvfold-chat", int(stored["version"])
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON at line {error.lineno}, and would be overwritten. Mend it, or name another file."
        ) from None
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        is_ours = False
    if not is_ours:
        raise InputError(f"{path} is not a kvfold chat history, and would be overwritten. Name another file.")
    if version > VERSION:
        raise InputError(f"{path} was made by a newer kvfold: its format has version {version}. Upgrade kvfold.")
    messages, dropped = stored.get("messages"), stored.get("dropped", 0)
    if not isinstance(messages, list) or type(dropped) is not int or not 0 <= dropped <= len(messages):
        raise InputError(f"{path} needs a list of messages, and at most that many dropped.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not all(isinstance(message.get(name), str) for name in ("role", "content")):
            raise InputError(f"{path}: message {number} needs a role and a content, both texts.")
    return History(messages, dropped)


def write_history(path: Path, history: History) -> None:
    stored = {"format": "kvfold-chat", "version": VERSION, "dropped": history.dropped, "messages": history.messages}
    with replacing(path) as file:
        file.write(json.dumps(stored, ensure_ascii=False, indent=1).encode(errors="backslashreplace") + b"\n")
