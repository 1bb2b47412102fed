"""Writes a reply, or what is new of it, as one of OpenAI's choices."""

import codecs
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from kvfold.engine.request import Delta, Logprob, Request, RequestOutput
from kvfold.server.errors import ApiError
from kvfold.server.token_bytes import TokenBytes

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice(ABC):
    id_prefix: ClassVar[str]
    kind: ClassVar[str]
    streamed_kind: ClassVar[str]

    def __init__(self, index: int, request: Request, spelling: TokenBytes | None) -> None:
        """With a `spelling`, it gives log-probabilities."""
        self.index, self.request, self._spelling = index, request, spelling
        self._read, self._has_begun, self.has_ended = 0, False, False

    def reply(self) -> RequestOutput | None:
        """Once it is whole. It raises what made the request fail."""
        reply = self.request.result() if self.request.done else None
        if reply and reply.finish_reason == "cancelled":
            raise ApiError(503, "The server has shut down before the reply was finished.")
        return reply

    def take(self, *, streamed: bool) -> list[Json]:
        """What has come since the last call."""
        reply = self.reply()
        deltas = self.request.deltas[self._read :]
        if self.has_ended or not (deltas or reply):
            return []
        self._read += len(deltas)
        written = self._write(Delta.joined(deltas), reply, streamed=streamed)
        self._has_begun, self.has_ended = True, reply is not None
        return written

    @abstractmethod
    def _write(self, delta: Delta, reply: RequestOutput | None, *, streamed: bool) -> list[Json]: ...

    def _choice(self, logprobs: Json | None = None, reply: RequestOutput | None = None, **content: object) -> Json:
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": reply and reply.finish_reason}


class ChatChoice(Choice):
    id_prefix, kind, streamed_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _write(self, delta: Delta, reply: RequestOutput | None, *, streamed: bool) -> list[Json]:
        text, logprobs, scores = delta.text, [logprob for logprob in delta.logprobs if logprob.is_content], None
        reasoning = {"reasoning_content": delta.reasoning_content} if delta.reasoning_content else {}
        if spelling := self._spelling:
            content = [
                _entry(spelling, own.token_id, own.logprob) | {"top_logprobs": [_entry(spelling, *o) for o in own.top]}
                for own in logprobs
                if own.token_id not in spelling.silent
            ]
            scores = {"content": content, "refusal": None}
        if not streamed:
            message = {"role": "assistant", "content": text, "refusal": None} | reasoning
            return [self._choice(scores, reply, message=message)]
        chunks = [] if self._has_begun else [self._choice(delta={"role": "assistant", "content": ""})]
        chunks += [self._choice(delta=reasoning)] if reasoning else []
        chunks += [self._choice(scores, delta={"content": text})] if text or logprobs else []
        return chunks + ([self._choice(None, reply, delta={})] if reply else [])


def _entry(spelling: TokenBytes, token: int, logprob: float) -> Json:
    data = list(spelling.bytes_of(token))
    return {"token": spelling.name_of(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class TextChoice(Choice):
    id_prefix, kind, streamed_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, spelling: TokenBytes | None, prompt: str, *, echo: bool) -> None:
        super().__init__(index, request, spelling)
        self._prompt, self._echo = prompt, echo
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def _write(self, delta: Delta, reply: RequestOutput | None, *, streamed: bool) -> list[Json]:
        echoes, request = self._echo and not self._has_begun, self.request
        scores: Json | None = None
        if spelling := self._spelling:
            scores = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if echoes:
                # A tokenizer may have put a token, or a space, before the text.
                spelled = b"".join(map(spelling.bytes_of, request.prompt_ids)).decode(errors="replace")
                self._offset = -max(spelled.find(self._prompt), 0)
                self._add(scores, spelling, request.prompt_ids[0], None)
                for own in request.prompt_logprobs:
                    self._add(scores, spelling, own.token_id, own)
            if not self._has_begun:
                self._offset = len(self._prompt)
            for own in delta.logprobs:
                self._add(scores, spelling, own.token_id, own, is_shown=own.token_id not in spelling.silent)
        return [self._choice(scores, reply, text=self._prompt * echoes + delta.text)]

    def _add(
        self, scores: Json, spelling: TokenBytes, token: int, own: Logprob | None, *, is_shown: bool = True
    ) -> None:
        scores["tokens"].append(spelling.name_of(token))
        scores["token_logprobs"].append(own and max(own.logprob, _LEAST_LOGPROB))
        top = own and {spelling.name_of(one): max(p, _LEAST_LOGPROB) for one, p in [*own.top, (token, own.logprob)]}
        scores["top_logprobs"].append(top)
        scores["text_offset"].append(max(self._offset, 0))
        self._offset += len(self._characters.decode(spelling.bytes_of(token))) if is_shown else 0
