"""The bodies of completion and chat requests, and their conversion to `SamplingParams`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvfold.engine.sampling_params import MOST_LOGPROBS, OptionError, SamplingParams, check_number
from kvfold.models.tokenization.message_fields import REASONING_FIELDS, fields_with_content
from kvfold.server.errors import ApiError
from kvfold.server.parsing import parse_json
from kvfold.utils.errors import first_invalid_field, suggest

MOST_CHOICES = 128
MOST_MESSAGES = 20_000
MOST_BIASES = 65_536

# These fields change nothing in a response.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}
# Not supported, and so accepted only with values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "audio": [],
    "web_search_options": [],
}
# These go to `SamplingParams` as they are, which checks them for the server and for `Engine` alike.
_SAMPLING_FIELDS = (
    *("min_tokens", "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "seed", "stop"),
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """The fields of both kinds of request. Its extra fields are the `_SAMPLING_FIELDS` that were given."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        given = parse_json(data)
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        known = [*cls.model_fields, *_SAMPLING_FIELDS]
        for name in [name for name in given if name not in known]:
            value = given.pop(name)
            if name not in _NEUTRAL:
                raise OptionError(name[:80], f"There is no option '{name:.80}'. {suggest(name[:80], known)}")
            if value not in _NEUTRAL[name]:
                raise OptionError(name, f"{name} is not supported, and the answer would be another without it.")
        for name, most in (("messages", MOST_MESSAGES), ("logit_bias", MOST_BIASES)):
            if isinstance(value := given.get(name), list | dict) and len(value) > most:
                raise OptionError(name, f"{name} has {len(value):,} entries, and the limit is {most:,}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            field, reason = first_invalid_field(error)
            raise OptionError(field, f"{field}: {reason}.") from None

    def forget_prompts(self) -> None:
        """Free the prompts once they are tokenised. They may have parts that are ignored, and that no limit counts."""
        for name in type(self).model_fields.keys() & {"prompt", "messages"}:
            setattr(self, name, [])

    def _choices(self) -> int:
        return self.n

    def _options(self, least_tokens: int, default_tokens: int | None, **more: object) -> SamplingParams:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (longest := getattr(self, name)) is not None:
            check_number(name, longest, least_tokens)
        if len(self.logit_bias or ()) * self._choices() > MOST_BIASES:
            raise OptionError("logit_bias", f"logit_bias's entries times the choices may be at most {MOST_BIASES:,}.")
        more |= {"logit_bias": self.logit_bias, "ignore_eos": self.ignore_eos, "cache_salt": self.cache_salt}
        more["max_tokens"] = default_tokens if longest is None else longest
        return SamplingParams.of((self.model_extra or {}) | more)


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: Any = None
    best_of: int | None = None

    def options(self) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise OptionError("best_of", "best_of is not supported. Ask for that many with n and logprobs, and choose.")
        logprobs = None if self.logprobs is False else self.logprobs
        scores_prompt = self.echo and logprobs is not None
        return self._options(int(not self.echo), 16, logprobs=logprobs, prompt_logprobs=scores_prompt)

    def _listed(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return self.prompt if is_batch else [self.prompt]

    def _choices(self) -> int:
        if (count := len(self._listed()) * self.n) > MOST_CHOICES:
            raise OptionError("prompt", f"A request has at most {MOST_CHOICES} choices: its prompts times n.")
        return count

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: object) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

        self._choices()
        if not all(map(is_one, prompts := self._listed())):
            raise OptionError("prompt", "prompt must be a text, a list of token ids, or a list of either.")
        return prompts


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: Any = None
    function_call: Any = None

    def plain(self, place: str) -> dict[str, str]:
        if self.tool_calls or self.function_call:
            raise OptionError(place, f"{place} has a tool call, and tools are not supported.")
        _check_unused(self.model_extra or {}, place)
        content = (self.refusal or "") if self.content is None and self.role == "assistant" else self.content
        if isinstance(content, list):
            content = "\n".join(_text_of(part, f"{place}.content") for part in content)
        if not isinstance(content, str):
            raise OptionError(f"{place}.content", f"{place}.content must be a text or a list of parts.")
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        reasoning = next(filter(None, (getattr(self, name) for name in REASONING_FIELDS)), None)
        optional = {"name": self.name, "reasoning_content": reasoning}
        return message | {key: value for key, value in optional.items() if value}


def _check_unused(fields: dict[str, Any], place: str) -> None:
    for name in fields_with_content(fields):
        field = f"{place}.{name!a:.80}".replace("'", "")
        raise OptionError(field, f"{field} is not supported, so the model would not see it. Remove it, or send text.")


def _text_of(part: object, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(part, dict) and kind in ("text", "refusal") and isinstance(text := part.get(kind), str):
        _check_unused({name: value for name, value in part.items() if name != kind}, place)
        return text
    raise OptionError(place, f'{place} has a part of type {kind!r:.40}. Only {{"type": "text", "text": ...}} is taken.')


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0

    def options(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs", "top_logprobs needs logprobs to be true.")
        return self._options(1, None, logprobs=self.top_logprobs if self.logprobs else None)

    def prompts(self) -> list[list[dict[str, str]]]:
        return [[message.plain(f"messages.{place}") for place, message in enumerate(self.messages)]]
