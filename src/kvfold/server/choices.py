"""Formats a sequence's output, or the new part of it, as a choice of OpenAI's API."""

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

    def __init__(self, index: int, request: Request, token_bytes: TokenBytes | None) -> None:
        """The choice has log-probabilities if `token_bytes` is given."""
        self.index, self.request, self._token_bytes = index, request, token_bytes
        self._sent_deltas, self._has_begun, self.has_ended = 0, False, False

    def output(self) -> RequestOutput | None:
        """Return the finished output, or None while the sequence runs. Raises the error that made it fail."""
        output = self.request.result() if self.request.done else None
        if output and output.finish_reason == "cancelled":
            raise ApiError(503, "The server has shut down before the reply was finished.")
        return output

    def take(self, *, streamed: bool) -> list[Json]:
        """Return the JSON of the output since the last call: one choice, or any number of chunks if `streamed`."""
        output = self.output()
        deltas = self.request.deltas[self._sent_deltas :]
        if self.has_ended or not (deltas or output):
            return []
        self._sent_deltas += len(deltas)
        written = self._write(Delta.joined(deltas), output, streamed=streamed)
        self._has_begun, self.has_ended = True, output is not None
        return written

    @abstractmethod
    def _write(self, delta: Delta, output: RequestOutput | None, *, streamed: bool) -> list[Json]: ...

    def _choice(self, logprobs: Json | None = None, output: RequestOutput | None = None, **content: object) -> Json:
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": output and output.finish_reason}


class ChatChoice(Choice):
    id_prefix, kind, streamed_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _write(self, delta: Delta, output: RequestOutput | None, *, streamed: bool) -> list[Json]:
        text, logprobs, scores = delta.text, [logprob for logprob in delta.logprobs if logprob.is_content], None
        reasoning = {"reasoning_content": delta.reasoning_content} if delta.reasoning_content else {}
        if token_bytes := self._token_bytes:
            content = [
                _entry(token_bytes, logprob.token_id, logprob.logprob)
                | {"top_logprobs": [_entry(token_bytes, *alternative) for alternative in logprob.top]}
                for logprob in logprobs
                if logprob.token_id not in token_bytes.silent
            ]
            scores = {"content": content, "refusal": None}
        if not streamed:
            message = {"role": "assistant", "content": text, "refusal": None} | reasoning
            return [self._choice(scores, output, message=message)]
        chunks = [] if self._has_begun else [self._choice(delta={"role": "assistant", "content": ""})]
        chunks += [self._choice(delta=reasoning)] if reasoning else []
        chunks += [self._choice(scores, delta={"content": text})] if text or logprobs else []
        return chunks + ([self._choice(None, output, delta={})] if output else [])


def _entry(token_bytes: TokenBytes, token: int, logprob: float) -> Json:
    data = list(token_bytes.bytes_of(token))
    return {"token": token_bytes.name_of(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class TextChoice(Choice):
    id_prefix, kind, streamed_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, index: int, request: Request, token_bytes: TokenBytes | None, prompt: str, *, echo: bool
    ) -> None:
        super().__init__(index, request, token_bytes)
        self._prompt, self._echo = prompt, echo
        self._offset, self._characters = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def _write(self, delta: Delta, output: RequestOutput | None, *, streamed: bool) -> list[Json]:
        echoes, request = self._echo and not self._has_begun, self.request
        scores: Json | None = None
        if token_bytes := self._token_bytes:
            scores = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if echoes:
                # A tokenizer may have put a token, or a space, before the text.
                spelled = b"".join(map(token_bytes.bytes_of, request.prompt_ids)).decode(errors="replace")
                self._offset = -max(spelled.find(self._prompt), 0)
                self._add(scores, token_bytes, request.prompt_ids[0], None)
                for logprob in request.prompt_logprobs:
                    self._add(scores, token_bytes, logprob.token_id, logprob)
            if not self._has_begun:
                self._offset = len(self._prompt)
            for logprob in delta.logprobs:
                self._add(
                    scores, token_bytes, logprob.token_id, logprob, is_shown=logprob.token_id not in token_bytes.silent
                )
        return [self._choice(scores, output, text=self._prompt * echoes + delta.text)]

    def _add(
        self, scores: Json, token_bytes: TokenBytes, token: int, logprob: Logprob | None, *, is_shown: bool = True
    ) -> None:
        scores["tokens"].append(token_bytes.name_of(token))
        scores["token_logprobs"].append(logprob and max(logprob.logprob, _LEAST_LOGPROB))
        top = logprob and {
            token_bytes.name_of(token_id): max(value, _LEAST_LOGPROB)
            for token_id, value in [*logprob.top, (token, logprob.logprob)]
        }
        scores["top_logprobs"].append(top)
        scores["text_offset"].append(max(self._offset, 0))
        self._offset += len(self._characters.decode(token_bytes.bytes_of(token))) if is_shown else 0
