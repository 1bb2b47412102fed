"""`POST /v1/completions`."""

import codecs
from typing import Any, ClassVar

from pydantic import SkipValidation

from kvfold.engine.request import Delta, Logprob, Request, RequestOutput
from kvfold.engine.sampling_params import OptionError
from kvfold.server.apis.base import Context, Json, Reply
from kvfold.server.apis.openai_body import MOST_CHOICES, OpenAIBody
from kvfold.server.apis.openai_reply import LEAST_LOGPROB, OpenAIReply, choice_of
from kvfold.server.generation import Generation, GenerationRequest
from kvfold.server.token_bytes import TokenBytes

_DEFAULT_TOKENS = 16


class CompletionBody(OpenAIBody):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    echo: bool = False
    logprobs: SkipValidation[int | None] = None
    best_of: int | None = None

    unsupported: ClassVar = OpenAIBody.unsupported | {"add_special_tokens": [True], "tools": [[]]}

    def prompts(self) -> list[Any]:
        def is_one(prompt: object) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})

        given: Any = self.prompt
        prompts = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
        if len(prompts) * self.n > MOST_CHOICES:
            raise OptionError("prompt", f"A request has at most {MOST_CHOICES} choices: its prompts times n.")
        if not all(map(is_one, prompts)):
            raise OptionError("prompt", "prompt must be a text, a list of token ids, or a list of either.")
        return prompts

    def request(self, context: Context) -> GenerationRequest:
        if self.best_of not in (None, 1, self.n):
            raise OptionError("best_of", "best_of is not supported. Ask for that many with n and logprobs, and choose.")
        prompts, logprobs = self.prompts(), None if self.logprobs is False else self.logprobs
        given = self._options(context, len(prompts) * self.n, least_tokens=int(not self.echo))
        options = {"max_tokens": _DEFAULT_TOKENS, "logprobs": logprobs} | given
        options["prompt_logprobs"] = self.echo and logprobs is not None
        return GenerationRequest.of(prompts, options, self.n, has_default_length="max_tokens" not in given)

    def reply(self, generation: Generation, context: Context) -> Reply:
        return CompletionReply(self, generation, context)


class CompletionReply(OpenAIReply):
    id_prefix, kind, streamed_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, generation: Generation, context: Context) -> None:
        super().__init__(body, generation, context)
        self._echo, is_needed = body.echo, body.echo or generation.has_logprobs
        self._prompts = [
            "" if not is_needed else prompt if isinstance(prompt, str) else context.token_bytes.decode(prompt)
            for prompt in body.prompts()
        ]
        self._scores = [_Scores(context.token_bytes) for _ in generation.choices]

    def _write(self, index: int, delta: Delta, output: RequestOutput | None, *, is_first: bool) -> list[Json]:
        prompt, scores = self._prompts[index // self.generation.n], None
        if self._token_bytes:
            if is_first:
                self._scores[index].begin(prompt, self.generation.choices[index].request if self._echo else None)
            scores = self._scores[index].take(delta.logprobs)
        return [choice_of(index, scores, output, text=prompt * (self._echo and is_first) + delta.text)]


class _Scores:
    """Writes one choice's log-probabilities, with each token's offset in the text."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes, self._offset = token_bytes, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._columns = _no_scores()

    def begin(self, prompt: str, echoed: Request | None) -> None:
        if echoed:
            # A tokenizer may have put a token, or a space, before the text.
            spelled = b"".join(map(self._token_bytes.bytes_of, echoed.prompt_ids)).decode(errors="replace")
            self._offset = -max(spelled.find(prompt), 0)
            self._add(echoed.prompt_ids[0], None)
            for logprob in echoed.prompt_logprobs:
                self._add(logprob.token_id, logprob)
        self._offset = len(prompt)

    def take(self, logprobs: list[Logprob]) -> Json:
        for logprob in logprobs:
            self._add(logprob.token_id, logprob, is_shown=logprob.token_id not in self._token_bytes.silent)
        columns, self._columns = self._columns, _no_scores()
        return columns

    def _add(self, token: int, logprob: Logprob | None, *, is_shown: bool = True) -> None:
        token_bytes, columns = self._token_bytes, self._columns
        columns["tokens"].append(token_bytes.name_of(token))
        columns["token_logprobs"].append(logprob and max(logprob.logprob, LEAST_LOGPROB))
        top = logprob and {
            token_bytes.name_of(token_id): max(value, LEAST_LOGPROB)
            for token_id, value in [*logprob.top, (token, logprob.logprob)]
        }
        columns["top_logprobs"].append(top)
        columns["text_offset"].append(max(self._offset, 0))
        self._offset += len(self._characters.decode(token_bytes.bytes_of(token))) if is_shown else 0


def _no_scores() -> Json:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
