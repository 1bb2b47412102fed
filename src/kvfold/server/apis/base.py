"""What every API has: a body that translates to a `GenerationRequest`, and a reply that writes the outputs."""

import difflib
import json
import logging
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, SkipValidation, ValidationError

from kvfold.engine.sampling_params import OptionError
from kvfold.server.errors import ApiError
from kvfold.server.generation import Generation, GenerationRequest
from kvfold.server.parsing import parse_json
from kvfold.server.response_store import ResponseStore
from kvfold.server.token_bytes import TokenBytes
from kvfold.utils.errors import first_invalid_field, suggest

Json = dict[str, Any]
T = TypeVar("T")
ListOf = Annotated[list[T], Field(fail_fast=True)]
"""Validation stops at the first bad item. An error for each of a million would hold the GIL for seconds."""

MOST_MESSAGES = 20_000
MOST_BIASES = 65_536

_MOST_ENTRIES = {"messages": MOST_MESSAGES, "input": MOST_MESSAGES, "logit_bias": MOST_BIASES, "metadata": 1024}
_MOST_LOGGED_NAMES = 256
_ITEMS_AT_ONCE = 256
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)

_log = logging.getLogger("kvfold")

encode = json.JSONEncoder(separators=(",", ":")).encode


def refuse_unknown(name: str, known: Collection[str]) -> None:
    raise OptionError(
        name[:80], f"There is no option '{name:.80}'. {suggest(name[:80], known) if known else ''}".strip()
    )


class UnknownFields:
    """Logs the name of each unknown field once. Clients send those of other servers, and must not be refused."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def __call__(self, name: str, known: Collection[str]) -> None:
        name = name if _PLAIN_NAME.fullmatch(name) else "(with an unusual name)"
        if name not in self._logged and len(self._logged) < _MOST_LOGGED_NAMES:
            self._logged.add(name)
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1, 0.8))
            _log.warning("Ignoring the unknown field %s.%s", name, guess)


@dataclass(frozen=True)
class Context:
    """What a body's translation needs to know of its server."""

    model: str
    token_bytes: TokenBytes
    on_unknown: Callable[[str, Collection[str]], None] = refuse_unknown
    """It is given an unknown field's name, and the known ones."""
    reasoning_effort: str | None = None
    """For chats that ask for none."""
    responses: ResponseStore = field(default_factory=ResponseStore)


class Body(BaseModel):
    model: str | None = None

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Known fields that change nothing in a reply."""
    unsupported: ClassVar[dict[str, list[object]]] = {}
    """Known fields that kvfold cannot honour, each with the values that ask for nothing."""

    @classmethod
    def parse(cls, data: bytes | bytearray, context: Context) -> Self:
        given = parse_json(data)
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None and name not in cls.ignored}
        known = cls.model_fields.keys()
        for name in [name for name in given if name not in known]:
            value = given.pop(name)
            if name in cls.unsupported and value not in cls.unsupported[name]:
                neutral = "".join(f", or set it to {json.dumps(value)}" for value in cls.unsupported[name][:1])
                raise OptionError(name, f"{name} is not supported. Leave it out{neutral}.")
            if name not in cls.unsupported:
                context.on_unknown(name, known)
        for name, most in _MOST_ENTRIES.items():
            if isinstance(value := given.get(name), list | dict) and len(value) > most:
                raise OptionError(name, f"{name} has {len(value):,} entries, and the limit is {most:,}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            field, reason = first_invalid_field(error)
            raise OptionError(field, f"{field}: {reason}.") from None


class _Sampling(BaseModel):
    """These go to `SamplingParams` as they are, which checks them for the server and for `Engine` alike."""

    temperature: SkipValidation[float | None] = None
    top_p: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = None
    min_p: SkipValidation[float | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    seed: SkipValidation[int | None] = None
    min_tokens: SkipValidation[int | None] = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None


class GenerationBody(_Sampling, Body, ABC):
    stream: bool = False

    @property
    def stored_bytes(self) -> int:
        """The size of the stored JSON that `request` has read, which counts as part of the body."""
        return 0

    @abstractmethod
    def request(self, context: Context) -> GenerationRequest: ...

    @abstractmethod
    def reply(self, generation: Generation, context: Context) -> "Reply":
        """The reply must not keep the body, of which no limit counts the parts that are ignored."""

    def _sampling(self) -> Json:
        options = {name: value for name in _Sampling.model_fields if (value := getattr(self, name)) is not None}
        # To vLLM and llama.cpp, -1 is no seed.
        return {name: value for name, value in options.items() if (name, value) != ("seed", -1)}


class Reply(ABC):
    """Writes a generation's outputs once, either whole or as server-sent events."""

    def __init__(self, generation: Generation, *, is_streamed: bool) -> None:
        self.generation, self.is_streamed = generation, is_streamed

    @abstractmethod
    def whole(self) -> Json:
        """All sequences must have finished."""

    def whole_in_pieces(self) -> Iterator[str]:
        yield from encode_in_pieces(self.whole())

    @abstractmethod
    def events(self) -> Iterator[str]:
        """Yield the text of the events for what has come since the last call. Raises a failed sequence's error."""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """Return the events that end a stream which has failed."""


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def encode_in_pieces(value: object) -> Iterator[str]:
    """Yield a value's JSON in pieces. One call of the encoder would hold the GIL for all of a long list."""
    if isinstance(value, dict) and value:
        for index, (key, inner) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(key)}:"
            yield from encode_in_pieces(inner)
        yield "}"
    elif isinstance(value, list) and value:
        for begin in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if begin else "[") + encode(value[begin : begin + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield encode(value)
