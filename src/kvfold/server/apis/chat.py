"""`POST /v1/chat/completions`."""

import dataclasses
from collections import Counter
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from kvfold.engine.request import Delta, RequestOutput, ToolCall
from kvfold.engine.sampling_params import MOST_LOGPROBS, OptionError
from kvfold.models.tokenization.message_fields import REASONING_FIELDS, fields_with_content
from kvfold.server.apis.base import Context, Json, Reply
from kvfold.server.apis.content import check_no_media, effort_of, system_text_of, text_of
from kvfold.server.apis.openai_body import OpenAIBody
from kvfold.server.apis.openai_reply import LEAST_LOGPROB, OpenAIReply, choice_of
from kvfold.server.generation import Generation, GenerationRequest
from kvfold.server.token_bytes import TokenBytes


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: SkipValidation[str | list[Json] | None] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: SkipValidation[list[Json] | None] = None
    tool_call_id: str | None = None
    prefix: bool | None = None
    """Mistral's and DeepSeek's way to ask that a final message be continued."""

    def plain(self, place: str, context: Context) -> Json:
        check_no_media(self.model_extra or {}, place)
        for name in fields_with_content(self.model_extra or {}):
            context.on_unknown(f"messages.{name}", ())
        role = "system" if self.role == "developer" else self.role
        content = (self.refusal or "") if self.content is None and role in ("assistant", "tool") else self.content
        message = {
            "role": role,
            "content": (system_text_of if role == "system" else text_of)(content, f"{place}.content"),
        }
        reasoning = next(filter(None, (getattr(self, name) for name in REASONING_FIELDS)), None)
        optional = {"name": self.name, "reasoning_content": reasoning}
        optional |= {"tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        return message | {key: value for key, value in optional.items() if value}


class ChatBody(OpenAIBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    tools: SkipValidation[list[Json] | None] = None
    tool_choice: SkipValidation[str | Json | None] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    # vLLM's
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    thinking_token_budget: Annotated[int | None, Field(ge=0)] = None
    # OpenRouter's and Ollama's
    reasoning: Json = {}
    think: bool | str | None = None

    unsupported: ClassVar = OpenAIBody.unsupported | {"add_special_tokens": [False], "echo": [False]}

    def request(self, context: Context) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs", "top_logprobs needs logprobs to be true.")
        messages = [message.plain(f"messages.{place}", context) for place, message in enumerate(self.messages)]
        effort = self.reasoning_effort or self.reasoning.get("effort")
        if effort is None and self.think is not None:
            effort = self.think if isinstance(self.think, str) else "medium" if self.think else "none"
        passed = "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"
        options = {name: getattr(self, name) for name in passed} | {
            "continue_final_message": self.continue_final_message or self.messages[-1].prefix,
            "reasoning_effort": effort_of(effort, context),
            "thinking_budget": self.thinking_token_budget,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return GenerationRequest.of([messages], self._options(context, self.n) | options, self.n)

    def reply(self, generation: Generation, context: Context) -> Reply:
        return ChatReply(self, generation, context)


class ChatReply(OpenAIReply):
    id_prefix, kind, streamed_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation, context: Context) -> None:
        super().__init__(body, generation, context)
        self._sent_calls: Counter[int] = Counter()

    def _write(self, index: int, delta: Delta, output: RequestOutput | None, *, is_first: bool) -> list[Json]:
        logprobs, scores = [logprob for logprob in delta.logprobs if logprob.is_content], None
        if token_bytes := self._token_bytes:
            content = [
                _entry(token_bytes, logprob.token_id, logprob.logprob)
                | {"top_logprobs": [_entry(token_bytes, *alternative) for alternative in logprob.top]}
                for logprob in logprobs
                if logprob.token_id not in token_bytes.silent
            ]
            scores = {"content": content, "refusal": None}
        if output and not self.is_streamed:
            text = output.text or (None if output.tool_calls else "")
            return [choice_of(index, scores, output, message=output.message | {"content": text, "refusal": None})]
        chunks = [choice_of(index, delta={"role": "assistant", "content": ""})] if is_first else []
        if delta.reasoning_content:
            chunks.append(choice_of(index, delta={"reasoning_content": delta.reasoning_content}))
        if delta.text or logprobs:
            chunks.append(choice_of(index, scores, delta={"content": delta.text}))
        for call in delta.tool_calls:
            chunks += [choice_of(index, delta={"tool_calls": [part]}) for part in self._parts_of(index, call)]
        return chunks + ([choice_of(index, None, output, delta={})] if output else [])

    def _parts_of(self, index: int, call: ToolCall) -> list[Json]:
        """As from OpenAI, the first has the call's id and name, and the arguments follow."""
        place = {"index": self._sent_calls[index]}
        self._sent_calls[index] += 1
        return [
            place | dataclasses.replace(call, arguments="").plain,
            place | {"function": {"arguments": call.arguments}},
        ]


def _entry(token_bytes: TokenBytes, token: int, logprob: float) -> Json:
    data = list(token_bytes.bytes_of(token))
    return {"token": token_bytes.name_of(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}
