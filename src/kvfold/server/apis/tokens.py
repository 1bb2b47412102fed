"""The routes that only tokenise: `/tokenize` and `/detokenize`, as vLLM and llama.cpp have them, and `count_tokens`."""

from typing import ClassVar, Protocol, Self

from pydantic import SkipValidation

from kvfold.engine.sampling_params import OptionError
from kvfold.models.tokenization.prompts import Prompts
from kvfold.server.apis.anthropic import MessagesBody
from kvfold.server.apis.base import Body, Context, Json, ListOf
from kvfold.server.apis.chat import ChatBody, ChatMessage

MOST_TOKENS = 1 << 19
"""Or the context, if that is longer. Clients count a prompt to learn whether it fits, so it need not."""


class TokenBody(Protocol):
    @property
    def model(self) -> str | None: ...

    @classmethod
    def parse(cls, data: bytes | bytearray, context: Context) -> Self: ...

    def answer(self, prompts: Prompts, context: Context) -> Json: ...


def _widened(prompts: Prompts) -> Prompts:
    return prompts.with_limit(max(prompts.limit or 0, MOST_TOKENS))


class TokenizeBody(ChatBody):
    messages: ListOf[ChatMessage] = []
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    # llama.cpp's
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False

    unsupported: ClassVar = ChatBody.unsupported | {"parse_special": [True]}

    def answer(self, prompts: Prompts, context: Context) -> Json:
        if [bool(self.messages), self.prompt is not None, self.content is not None].count(True) != 1:
            raise OptionError("prompt", "Give one of prompt, content and messages.")
        widened, name_of = _widened(prompts), context.token_bytes.name_of
        if self.messages:
            ids = widened.ids_of(self.request(context).prompts[0])[0]
        else:
            is_framed = self.add_special if self.prompt is None else self.add_special_tokens
            ids = widened.encode_text(self.prompt or self.content or "", add_special_tokens=is_framed)
            ids = ids and widened.checked(ids)
        return {
            "count": len(ids),
            "max_model_len": prompts.limit,
            "tokens": [{"id": token, "piece": name_of(token)} for token in ids] if self.with_pieces else ids,
            "token_strs": list(map(name_of, ids)) if self.return_token_strs else None,
        }


class DetokenizeBody(Body):
    tokens: SkipValidation[list[int]]

    def answer(self, prompts: Prompts, context: Context) -> Json:
        if not isinstance(self.tokens, list) or not set(map(type, self.tokens)) <= {int}:
            raise OptionError("tokens", "tokens must be a list of token ids.")
        text = context.token_bytes.decode(self.tokens and _widened(prompts).checked(self.tokens))
        return {"prompt": text, "content": text}


class CountTokensBody(MessagesBody):
    def answer(self, prompts: Prompts, context: Context) -> Json:
        return {"input_tokens": len(_widened(prompts).ids_of(self.request(context).prompts[0])[0])}
