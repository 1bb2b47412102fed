"""An agent's tool loop on `kvfold serve`, beside llama.cpp's server and transformers, and what structured output costs.

make build/llama/server/bin/llama-server
python benchmarks/agents.py --text wikitext2_test.txt
"""

import argparse
import contextlib
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import anthropic
import jsonschema
import numpy as np
import openai
import torch
import transformers
from llama import PEER, Worker, gguf_file
from load import transformers_manager
from servers import PEER_WEIGHTS, started
from transformers.generation.continuous_batching.cache import PagedAttentionCache

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from schemas import SCHEMAS

MODEL = "HuggingFaceTB/SmolLM3-3B"
CLIENTS, TURNS, NOTES_TOKENS, RESULT_TOKENS, REPLY_TOKENS = 8, 10, 600, 48, 32
SLOT_TOKENS = 2048
PEER_CACHE_BITS = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}
PAGE = {"type": "object", "properties": {"page": {"type": "integer"}}, "required": ["page"]}
READ = {"name": "read_page", "description": "Returns one page of the report.", "parameters": PAGE}
TOOLS = [{"type": "function", "function": READ}]
LONG_TASK = "Read the report from page {} on, and call read_page each time you are told of a page."
SHORT_TASK = "Call read_page for page {}."
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

Json = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    has_called: bool


Ask = Callable[[list[Json], str], Turn]
"""Sends a history, and extends it by the reply and by a text, as the result of its call or else as the user's."""


def ask_chat(url: str, history: list[Json], result: str) -> Turn:
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600) as client:
        reply = client.chat.completions.create(
            model="", messages=history, tools=TOOLS, temperature=0, max_tokens=REPLY_TOKENS, extra_body=NO_THINKING
        )
    message, usage = reply.choices[0].message, reply.usage
    results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in message.tool_calls or ()]
    history += [message.model_dump(exclude_none=True), *(results or [{"role": "user", "content": result}])]
    has_called = bool(results) or "<tool_call>" in message.content
    return Turn(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens, has_called)


def ask_responses(url: str, history: list[Json], result: str) -> Turn:
    options = {"tools": [{"type": "function", **READ}], "temperature": 0, "max_output_tokens": REPLY_TOKENS}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600) as client:
        reply = client.responses.create(model="", input=history, reasoning={"effort": "none"}, **options)
    calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": result} for call in calls]
    history += [*reply.output, *(results or [{"role": "user", "content": result}])]
    return Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens, bool(calls))


def ask_messages(url: str, history: list[Json], result: str) -> Turn:
    tools = [{"name": READ["name"], "description": READ["description"], "input_schema": PAGE}]
    options = {"system": history[0]["content"], "messages": history[1:], "tools": tools, "max_tokens": REPLY_TOKENS}
    with anthropic.Anthropic(base_url=url, api_key="unused", timeout=3600) as client:
        reply = client.messages.create(model="", extra_body={"temperature": 0}, **options)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results or result}]
    cached = usage.cache_read_input_tokens
    return Turn(usage.input_tokens + cached, cached, usage.output_tokens, bool(calls))


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._name, self._arguments, self._title = arguments.model, arguments, Path(arguments.model).name
        self._tokenizer = kvfold.load_tokenizer(self._name)
        self._config = transformers.AutoConfig.from_pretrained(self._name)
        text = read_text(arguments.text) if arguments.text else sample_text()
        self._ids = self._tokenizer.encode(" ".join(text[:100_000].split()), add_special_tokens=False)

    def _text(self, start: int, count: int) -> str:
        return self._tokenizer.decode(self._ids[start : start + count])

    def _opening(self, client: int, task: str = LONG_TASK) -> list[Json]:
        system = f"You read reports with a tool, one call in each turn. Your notes:\n\n{self._text(0, NOTES_TOKENS)}"
        return [{"role": "system", "content": system}, {"role": "user", "content": task.format(100 * client + 1)}]

    def _result(self, client: int, turn: int) -> str:
        text = self._text(NOTES_TOKENS + (client * TURNS + turn) * RESULT_TOKENS, RESULT_TOKENS)
        return f"{text}\n\nNow call read_page for page {100 * client + turn + 2}."

    def _kvfold(self, *options: object) -> contextlib.AbstractContextManager[str]:
        return started(
            sys.executable,
            "-m",
            "kvfold",
            "serve",
            self._name,
            "--weights",
            self._arguments.weights,
            "--recipe",
            "q4",
            *options,
        )

    def reuse(self) -> None:
        """The server is restarted on the same store after five turns."""
        asks = {"Chat completions": ask_chat, "Responses": ask_responses, "Messages": ask_messages}
        histories, turns = (
            {name: self._opening(client, SHORT_TASK) for client, name in enumerate(asks)},
            {name: [] for name in asks},
        )

        def talk(url: str, numbers: range, client: int, name: str) -> None:
            turns[name] += [asks[name](url, histories[name], self._result(client, turn)) for turn in numbers]

        with tempfile.TemporaryDirectory() as store:
            for numbers in (range(TURNS // 2), range(TURNS // 2, TURNS)):
                with self._kvfold("--store", store) as url, ThreadPoolExecutor(len(asks)) as clients:
                    list(clients.map(functools.partial(talk, url, numbers), range(len(asks)), asks))
        rows = []
        for name, taken in turns.items():
            sent = np.array([turn.prompt_tokens for turn in taken[:-1]])
            reused = np.minimum([turn.cached_tokens for turn in taken[1:]], sent)
            shares = reused.sum() / sent.sum(), min(reused / sent), (reused / sent)[TURNS // 2 - 1]
            rows.append([name, str(sum(turn.has_called for turn in taken)), *(f"{share:.1%}" for share in shares)])
        print_table(
            [f"{self._title}, {TURNS} turns", "Calls", "Reused", "In the worst turn", "After the restart"], rows
        )

    def _bytes(self, key_bits: float, value_bits: float) -> int:
        config = self._config
        channels = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
        return int(CLIENTS * SLOT_TOKENS * config.num_hidden_layers * channels * (key_bits + value_bits) / 8)

    @contextlib.contextmanager
    def _over_http(self, server: contextlib.AbstractContextManager[str]) -> Iterator[Ask]:
        with server as url:
            yield functools.partial(ask_chat, url)

    def _llama(self, keys: str, values: str, flash: str, shared: str) -> contextlib.AbstractContextManager[Ask]:
        """Its prompt cache in RAM would be more KV bytes. Each client keeps its slot, so nothing is lost without it."""
        options = (
            "--cache-type-k",
            keys,
            "--cache-type-v",
            values,
            "--flash-attn",
            flash,
            f"--{shared}",
            "--cache-ram",
            0,
        )
        options += "--parallel", CLIENTS, "--ctx-size", CLIENTS * SLOT_TOKENS, "--threads", torch.get_num_threads()
        command = (
            PEER / "server/bin/llama-server",
            "--model",
            gguf_file(Worker(), self._name, PEER_WEIGHTS[self._arguments.weights]),
            "--offline",
        )
        return self._over_http(started(*command, *options, environment={"OMP_PROC_BIND": "true"}))

    @contextlib.contextmanager
    def _transformers(self, tokens: int) -> Iterator[Ask]:
        """Its cache has the model's dtype, and 16-bit arithmetic is far slower on most CPUs. So the cache is cast."""
        model, tokenizer = (
            transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype="float32"),
            self._tokenizer,
        )
        create, update = PagedAttentionCache.__init__, PagedAttentionCache.update

        def create_narrow(cache: Any, *arguments: Any, **options: Any) -> None:
            create(cache, *arguments, **options | {"dtype": torch.float16})

        def update_narrow(cache: Any, keys: torch.Tensor, values: torch.Tensor, *rest: Any, **options: Any) -> Any:
            return tuple(side.float() for side in update(cache, keys.half(), values.half(), *rest, **options))

        def ask(history: list[Json], result: str) -> Turn:
            options = {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
            *_, (_, output) = generate(ids := tokenizer.apply_chat_template(history, TOOLS, **options), REPLY_TOKENS)
            has_called = "<tool_call>" in (text := tokenizer.decode(output.generated_tokens, skip_special_tokens=True))
            history += [
                {"role": "assistant", "content": text},
                {"role": "tool" if has_called else "user", "content": result},
            ]
            return Turn(len(ids), 0, len(output.generated_tokens), has_called)

        with (
            mock.patch.multiple(PagedAttentionCache, __init__=create_narrow, update=update_narrow),
            transformers_manager(model, tokens, 512, tokenizer.eos_token_id) as generate,
        ):
            yield ask

    def _run(self, ask: Ask) -> tuple[list[Turn], float]:
        """Return the turns and the seconds for them. No turn begins after the time limit."""
        began = time.perf_counter()

        def talk(client: int) -> list[Turn]:
            history, turns = self._opening(client), []
            while len(turns) < TURNS and time.perf_counter() - began < self._arguments.seconds:
                turns.append(ask(history, self._result(client, len(turns))))
            return turns

        with ThreadPoolExecutor(CLIENTS) as clients:
            turns = [turn for taken in clients.map(talk, range(CLIENTS)) for turn in taken]
        return turns, time.perf_counter() - began

    def loop(self) -> None:
        pool, wide = self._bytes(*[PEER_CACHE_BITS["q4_0"]] * 2), self._bytes(16, 16)
        servers = {
            "kvfold": (
                "kvfold `q4`",
                pool,
                lambda: self._over_http(self._kvfold("--kv-memory", pool, "--draft", "none")),
            ),
            "transformers": (
                "transformers, float16 cache",
                pool,
                lambda: self._transformers(CLIENTS * SLOT_TOKENS * pool // wide),
            ),
        }
        rows = []
        for wanted in self._arguments.server or ("kvfold", "q4_0,q4_0,on,no-kv-unified"):
            if wanted not in servers:
                keys, values, flash, shared = wanted.split(",")
                name = f"llama.cpp, {keys} keys, {values} values, {'flash' if flash == 'on' else 'no flash'}"
                name += ", one pool" * (shared == "kv-unified")
                size = self._bytes(PEER_CACHE_BITS[keys], PEER_CACHE_BITS[values])
                servers[wanted] = name, size, functools.partial(self._llama, keys, values, flash, shared)
            name, size, start = servers[wanted]
            with start() as ask:
                turns, seconds = self._run(ask)
            prefilled = sum(turn.prompt_tokens - turn.cached_tokens for turn in turns)
            counts = len(turns), sum(turn.has_called for turn in turns), sum(turn.output_tokens for turn in turns)
            cells = [f"{count:,}" for count in counts] + [f"{prefilled:,}" * (wanted != "transformers")]
            rows.append([name, format_size(size), *cells, f"{60 * len(turns) / seconds:.1f}"])
            note(str(rows[-1]))
        header = "KV bytes", "Turns", "Calls", "Tokens generated", "Prefilled", "Turns a minute"
        print_table([f"{self._title}, {CLIENTS} clients", *header], rows)

    def schemas(self) -> None:
        """Each constrained reply is followed by a free one of as many tokens, alone and in batches of ten."""
        rows, sampling = [], {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        with kvfold.Engine(self._name, "f16", draft=None) as engine:

            def timed(prompt: object, options: list[Json]) -> tuple[list[Any], float]:
                requests = [engine.submit(prompt, seed=seed, **sampling, **given) for seed, given in enumerate(options)]
                outputs = [request.result() for request in requests]
                return outputs, max(output.total_s - output.first_token_s for output in outputs)

            for count in (1, 10):
                finished, valid, seconds = 0, 0, np.zeros(2)
                for schema in SCHEMAS:
                    prompt = [{"role": "user", "content": f"Write JSON for this schema: {json.dumps(schema)}"}]
                    engine.submit(prompt, max_tokens=1).result()
                    outputs, constrained = timed(prompt, [{"json_schema": schema, "max_tokens": 200}] * count)
                    lengths = [{"max_tokens": len(output.token_ids), "ignore_eos": True} for output in outputs]
                    seconds += constrained, timed(prompt, lengths)[1]
                    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
                    texts = [output.text for output in outputs if output.finish_reason == "stop"]
                    finished, valid = (
                        finished + len(texts),
                        valid + sum(map(validator.is_valid, map(json.loads, texts))),
                    )
                cells = count * len(SCHEMAS), finished, valid, f"{seconds[1] / seconds[0]:.2f}x"
                rows.append([f"{count} at once", *map(str, cells)])
        print_table(
            [f"{self._title}, {len(SCHEMAS)} schemas", "Replies", "Finished", "Valid", "Of the free speed"], rows
        )


CASES = "reuse", "loop", "schemas"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--server", action="append", help="kvfold, transformers, or llama.cpp's as f16,f16,off,no-kv-unified; repeat it"
    )
    parser.add_argument("--weights", default="q4", choices=PEER_WEIGHTS)
    parser.add_argument("--seconds", type=float, default=3600, help="after which a server begins no more turns")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    note(describe_machine())
    bench = Bench(arguments := parser.parse_args())
    for case in arguments.cases or CASES:
        getattr(bench, case)()


if __name__ == "__main__":
    main()
