"""Chat templates and vocabularies for each spelling of tool calls, and a way to make a model say a given text."""

import collections
import contextlib
import functools
import json
from dataclasses import dataclass
from unittest import mock

import tokenizers
import transformers
from support import REAL_MODEL, build_model

from kvfold.engine.sampler import Sampler

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock", "description": "The time."}},
]
ASKED = [{"role": "user", "content": "How warm is Oslo?"}]

_TOKENS = 4096
_TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}HINT<|im_end|>
{% endif %}{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>
{% endif %}{% endif %}"""
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_HERMES = f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS} }}\n</tool_call>'
_SHORT_ID = "{% if call.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
_ONLY_ONE = "{% if not loop.first %}{{ raise_exception('Only one call') }}{% endif %}"
_OSLO = '{"city": "Oslo", "days": 2}'
_TAGS = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class Spelling:
    call_template: str
    one_call: str
    """What a model writes to ask for two days of Oslo's weather."""
    two_calls: str | None = None
    """The same, and then the clock."""
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    hint: str = ""


_ONE = f'<tool_call>\n{{"name": "weather", "arguments": {_OSLO}}}\n</tool_call>'
_TWO = f'{_ONE}\n<tool_call>\n{{"name": "clock", "arguments": {{}}}}\n</tool_call>'
_XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
_XML += "</function>\n</tool_call>"
SPELLINGS = {
    "hermes": Spelling(_HERMES, _ONE, _TWO, _TAGS),
    "hermes without tokens": Spelling(_HERMES, _ONE, _TWO),
    "hermes only in the hint": Spelling("", _ONE, _TWO, _TAGS, hint="Put calls in <tool_call></tool_call>."),
    "qwen xml": Spelling(
        f"<tool_call>\n<function={_NAME}>\n{_ARGUMENTS}</function>\n</tool_call>",
        _XML,
        f"{_XML}\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        _TAGS,
    ),
    "llama 3": Spelling(
        f'{_ONLY_ONE}{{"name": "{_NAME}", "parameters": {_ARGUMENTS} }}',
        f'{{"name": "weather", "parameters": {_OSLO}}}',
        special=("<|python_tag|>",),
    ),
    "mistral list": Spelling(
        f'{_SHORT_ID}[TOOL_CALLS][{{"name": "{_NAME}", "arguments": {_ARGUMENTS} }}]',
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_OSLO}}}]',
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_OSLO}}}, {{"name": "clock", "arguments": {{}}}}]',
        special=("[TOOL_CALLS]",),
    ),
    "mistral named": Spelling(
        f"{_SHORT_ID}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}",
        f"[TOOL_CALLS]weather[ARGS]{_OSLO}",
        f"[TOOL_CALLS]weather[ARGS]{_OSLO}[TOOL_CALLS]clock[ARGS]{{}}",
        special=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "harmony": Spelling(
        f"{{% if loop.first %}} to=functions.{_NAME}<|channel|>commentary<|message|>{_ARGUMENTS}<|call|>{{% endif %}}",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_OSLO}<|call|>",
        special=("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"),
    ),
}


@functools.cache
def _small_tokenizer():
    """The real model's tokenizer, cut to its most frequent tokens so that it is quick to copy and to index."""
    whole = json.loads(tokenizers.Tokenizer.from_pretrained(REAL_MODEL).to_str())
    vocabulary = {text: token for text, token in whole["model"]["vocab"].items() if token < _TOKENS}
    merges = [pair for pair in whole["model"]["merges"] if "".join(pair) in vocabulary]
    return json.dumps(whole | {"model": whole["model"] | {"vocab": vocabulary, "merges": merges}})


def plain_tokenizer():
    backend = tokenizers.Tokenizer.from_str(_small_tokenizer())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


@functools.cache
def tokenizer_for(name):
    spelling, tokenizer = SPELLINGS[name], plain_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", *spelling.added])
    tokenizer.add_tokens(list(spelling.special), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("HINT", spelling.hint).replace("CALL", spelling.call_template)
    return tokenizer


def chat_model(family="llama", **settings):
    """A tiny random model with room for the tokens of any of the spellings."""
    return build_model(
        family, **{"vocab_size": _TOKENS + 16, "max_position_embeddings": 8192, "hidden_size": 32} | settings
    )


@contextlib.contextmanager
def saying(tokenizer, *replies):
    """Make the next requests prefer these texts or ids, and then their end. A constraint still overrules that."""
    scripts, adjusted = collections.deque(replies), Sampler._adjusted

    def scripted(sampler, logits):
        if not sampler._generated:
            reply = scripts.popleft()
            sampler.script = [*(tokenizer.encode(reply) if isinstance(reply, str) else reply), tokenizer.eos_token_id]
        logits = logits.clone()
        logits[sampler.script[min(sampler._generated, len(sampler.script) - 1)]] += 1000
        return adjusted(sampler, logits)

    with mock.patch.object(Sampler, "_adjusted", scripted):
        yield
