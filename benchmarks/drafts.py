"""Drafts on real tasks: from the text, beside llama.cpp's n-gram drafts; from a small model; and the recipe `lossless`.

make build/llama/server/bin/llama-server
python benchmarks/drafts.py --text wikitext2_test.txt
"""

import argparse
import colorsys
import contextlib
import inspect
import itertools
import json
import os
import re
import tempfile
import textwrap
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from llama import PEER, Worker, gguf_file
from servers import PEER_WEIGHTS, started

import kvfold
from kvfold.cache.model_runner import ModelRunner
from kvfold.cli.output import note, print_table
from kvfold.drafts import Drafter, DraftRequest
from kvfold.engine.generate import generate_on_cache
from kvfold.engine.request import RequestOutput
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.speculation.options import DraftConfig
from kvfold.engine.speculation.speculator import Speculator
from kvfold.models.loading import load
from kvfold.models.tokenization.prompts import common_prefix
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REPLY_TOKENS, CHAT_TOKENS, CLIENTS = 160, 48, 16
LONG_PROMPT_TOKENS, LONG_REPLY_TOKENS, PLAIN_STEPS, COLD_STEPS = 7680, 256, 16, 6
TOPICS = (
    *("why the sky is blue", "how to bake bread", "what inflation is", "how vaccines work", "why cats purr"),
    *("how to plan a trip", "what a black hole is", "how to learn a language", "why leaves fall", "how tides arise"),
    *("what jazz is", "how to sleep better", "why Rome fell", "how a fridge works", "what a prime is", "how bees live"),
)
PEER_DRAFTS = {
    "no drafts": "none",
    "ngram-mod": "ngram-mod",
    "ngram-simple, 16 after 4": "ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16",
    "ngram-map-k, 24 after 6": "ngram-map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 24",
}

Chat = list[dict[str, str]]


def user(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def edits() -> list[Chat]:
    changes = {
        textwrap.indent: "Rename prefix to margin",
        colorsys.rgb_to_hls: "Rename maxc to largest and minc to smallest",
    }
    request = "```python\n{}```\n\n{} in this function, and change nothing else. Reply with the whole function."
    return [user(request.format(inspect.getsource(function), change)) for function, change in changes.items()]


def agent_turns() -> list[Chat]:
    """The turns of a scripted loop, each with the history before it."""
    call = '{{"tool": "{}", "arguments": {{"path": "src/shop/{}.py"{}}}}}'.format
    old, new = "total = sum(item.price for item in items)", "total = sum(item.price * item.count for item in items)"
    system = "You fix code with tools. Reply with one JSON call of read_file(path) or replace(path, old, new)."
    history, turns = [{"role": "system", "content": system}], []
    task = "The totals in src/shop/cart.py, src/shop/invoice.py and src/shop/refund.py ignore each item's count."
    for name in ("cart", "invoice", "refund"):
        source = f"def {name}_total(items, discount):\n    {old}\n    return round(total * (1 - discount), 2)"
        change = f', "old": "{old}", "new": "{new}"'
        for result, reply in ((task, call("read_file", name, "")), (source, call("replace", name, change))):
            turns.append(history := history + user(result))
            history, task = [*history, {"role": "assistant", "content": reply}], "Replaced. Go on with the next file."
    return turns[2:]


@dataclass(frozen=True, kw_only=True)
class Known(Drafter):
    """Drafts the replies that the engine is expected to give, so that checking them takes few steps."""

    name = "known"

    def guess(self, request: DraftRequest, draft: Sequence[int]) -> tuple[int, float] | None:
        reply = KNOWN_REPLIES[tuple(request.token_ids[: request.prompt_len])]
        place = len(request.token_ids) - request.prompt_len + len(draft)
        return (reply[place], 1.0) if place < len(reply) else None


KNOWN_REPLIES: dict[tuple[int, ...], list[int]] = {}


class Tally:
    """Adds up an engine's decoding, without the prefills."""

    def __init__(self) -> None:
        self.replies: list[list[int]] = []
        self._sums = np.zeros(5)

    def run(self, engine: kvfold.Engine, prompts: list[Any], **options: Any) -> list[RequestOutput]:
        before, outputs, after = engine.stats(), engine.generate(prompts, **options), engine.stats()
        counts = (
            getattr(after, name) - getattr(before, name)
            for name in ("decode_steps", "drafted_tokens", "accepted_tokens")
        )
        seconds = max(output.total_s for output in outputs) - min(output.first_token_s for output in outputs)
        self._sums += sum(len(output.token_ids) - 1 for output in outputs), seconds, *counts
        self.replies += [output.token_ids for output in outputs]
        return outputs

    @property
    def speed(self) -> float:
        return self._sums[0] / self._sums[1]

    def cells(self, baseline: "Tally") -> list[str]:
        steps, drafted, accepted = self._sums[2:]
        speeds = f"{baseline.speed:.2f}", f"{self.speed:.2f}", f"{self.speed / baseline.speed:.2f}x"
        return [*speeds, f"{accepted / max(drafted, 1):.0%}", f"{1 + accepted / steps:.2f}"]


@contextlib.contextmanager
def cold_files(engine: kvfold.Engine) -> Iterator[None]:
    """Drop the engine's spill files from the system's cache before each pass that reads them."""
    forward = ModelRunner.forward

    def forward_cold(runner: ModelRunner, batches: Sequence[Any], *rest: Any) -> torch.Tensor:
        if batches[0].kv_cache.groups[0].spiller:
            for segment in engine.kv_manager.pools[0].offload_segments:
                os.fsync(segment.backing.fileno())
                os.posix_fadvise(segment.backing.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return forward(runner, batches, *rest)

    with mock.patch.object(ModelRunner, "forward", forward_cold):
        yield


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._name = arguments, arguments.model
        self._model, self._tokenizer = load(self._name, weights=arguments.weights)
        self._title = f"{Path(self._name).name.removesuffix('-Instruct')}, `{arguments.weights}` weights"
        text = read_text(arguments.text) if arguments.text else sample_text()
        text = re.sub(r" @(.)@ | ([,.;:)'])|([(]) ", r"\1\2\3", text)  # WikiText has spaces around these
        self._paragraphs = [
            " ".join(line.split()) for line in text.splitlines() if len(line) > 500 and line.count("<unk>") < 3
        ]

    def _engine(self, recipe: str = "f16", **options: Any) -> kvfold.Engine:
        return kvfold.Engine(self._model, recipe, tokenizer=self._tokenizer, kv_memory="6GiB", **options)

    def _ids(self, chat: Chat) -> list[int]:
        return self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    def _quote(self, paragraph: str) -> str:
        start, end = (" ".join(words) for words in (paragraph.split()[:8], paragraph.split()[-8:]))
        return f'Copy out the long paragraph that begins with "{start}" and ends with "{end}", with every sentence.'

    def _tasks(self) -> dict[str, tuple[list[list[Chat]], int]]:
        """Each task has batches of prompts, which the contenders take in turns, and the length of a reply."""
        documents = [self._paragraphs[first : first + 3] for first in (0, 30)]
        chats = [user(f"Tell me {topic}.") for topic in TOPICS]
        tasks = {
            "Editing": ([[chat] for chat in edits()], REPLY_TOKENS),
            "Quoting": ([[user("\n\n".join([*texts, self._quote(texts[1])]))] for texts in documents], REPLY_TOKENS),
            "An agent's loop": ([[chat] for chat in agent_turns()], REPLY_TOKENS),
            "Open chat": ([[chat] for chat in chats[:4]], CHAT_TOKENS),
            f"Open chat, {CLIENTS} clients": ([chats], CHAT_TOKENS),
        }
        wanted = self._arguments.task
        return {name: task for place, (name, task) in enumerate(tasks.items()) if not wanted or place in wanted}

    def text(self) -> None:
        rows = []
        for name, (batches, length) in self._tasks().items():
            plain, drafted = Tally(), Tally()
            with self._engine(draft=None) as without, self._engine(draft_model=self._arguments.draft_model) as drafting:
                for batch in batches:
                    for tally, engine in ((drafted, drafting), (plain, without)):
                        engine.generate(batch, max_tokens=1)  # so that no request waits for another's prefill
                        tally.run(engine, batch, max_tokens=length)
            same = sum(first == second for first, second in zip(plain.replies, drafted.replies, strict=True))
            rows.append([name, *drafted.cells(plain), f"{same} of {len(plain.replies)}"])
            note(str(rows[-1]))
        header = "Tokens/s", "With drafts", "Speed", "Accepted", "Tokens a step", "Same replies"
        print_table([self._title, *header], rows)

    def peer(self) -> None:
        """llama.cpp has a 16-bit cache too. Its replies may differ from ours, as its weights are rounded otherwise."""
        tasks, rows = dict(list(self._tasks().items())[:2]), []
        path = gguf_file(Worker(), self._name, PEER_WEIGHTS[self._arguments.weights])
        with self._engine() as engine:
            tallies = [Tally() for _ in tasks]
            for tally, (batches, length) in zip(tallies, tasks.values(), strict=True):
                for batch in batches:
                    tally.run(engine, batch, max_tokens=length)
            rows.append(["kvfold", *(f"{tally.speed:.1f}" for tally in tallies)])
        for name, options in PEER_DRAFTS.items():
            command = (
                PEER / "server/bin/llama-server",
                "--model",
                path,
                "--offline",
                "--parallel",
                1,
                "--ctx-size",
                2048,
            )
            command += (
                "--threads",
                torch.get_num_threads(),
                "--flash-attn",
                self._arguments.flash,
                "--spec-type",
                *options.split(),
            )
            with started(*command, environment={"OMP_PROC_BIND": "true"}) as url:
                sums = [
                    np.sum([self._ask_peer(url, chat, length) for (chat,) in batches], 0)
                    for batches, length in tasks.values()
                ]
            rows.append([f"llama.cpp, {name}", *(f"{tokens / seconds:.1f}" for tokens, seconds in sums)])
            note(str(rows[-1]))
        print_table([f"{self._title}, tokens/s", *tasks], rows)

    def _ask_peer(self, url: str, chat: Chat, length: int) -> tuple[int, float]:
        body = json.dumps({"prompt": self._ids(chat), "n_predict": length, "temperature": 0}).encode()
        with urllib.request.urlopen(f"{url}/completion", body) as response:
            timings = json.load(response)["timings"]
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000

    def _long_prompts(self) -> tuple[list[int], dict[str, list[list[int]]]]:
        """Return the ids that all prompts begin with, and the prompts of each kind."""
        ids = self._tokenizer.encode("\n\n".join(self._paragraphs[:100]), add_special_tokens=False)
        document = self._tokenizer.decode(ids[: LONG_PROMPT_TOKENS - 72])
        inside = [paragraph for paragraph in self._paragraphs if paragraph in document]
        kinds: dict[str, Callable[[str], str]] = {
            "Quoting": self._quote,
            "Explaining": lambda text: (
                f'Explain in your own words the part that begins with "{" ".join(text.split()[:8])}".'
            ),
        }
        chosen = inside[:: len(inside) // (count := self._arguments.prompts // 2)][:count]
        prompts = {
            kind: [self._ids(user(f"{document}\n\n{ask(text)}")) for text in chosen] for kind, ask in kinds.items()
        }
        first, other = (each[0] for each in prompts.values())
        return first[: common_prefix(first, other)], prompts

    def lossless(self) -> None:
        """`f16` takes a few steps after each of `lossless`'s replies."""
        (opening, prompts), rows = self._long_prompts(), []
        reply = {"max_tokens": LONG_REPLY_TOKENS, "ignore_eos": True}
        with tempfile.TemporaryDirectory() as folder, kvfold.Store(disk=self._arguments.store or folder) as store:
            with self._engine(store=store, draft=None) as plain, self._engine("lossless", store=store) as lossless:
                plain.generate([opening], max_tokens=1)
                store.flush()
                tallies = defaultdict(lambda: (Tally(), Tally()))
                for kind, each in prompts.items():
                    for prompt in each:
                        tallies[kind][0].run(lossless, [prompt], **reply)
                        tallies[kind][1].run(plain, [prompt], max_tokens=PLAIN_STEPS, ignore_eos=True)
                        note(f"{kind}: {tallies[kind][0].cells(tallies[kind][1])}")
                    rows.append([f"{kind}, beside `f16`", *tallies[kind][0].cells(tallies[kind][1])])
            held = self._cold_rows(store, prompts, rows)
        print_table([self._title, "Tokens/s", "`lossless`", "Speed", "Accepted", "Tokens a step"], rows)
        full = len(opening) * kvfold.plan(self._model, len(opening)).bytes_per_token
        print(f"`lossless` held at most {format_size(held)} in memory, {full / held:.1f}x less than `f16`.")

    def same(self) -> None:
        """Both recipes prefill a question in one pass on the same document, since other chunks round otherwise."""
        (opening, prompts), same = self._long_prompts(), []
        (f16 := kvfold.Cache(self._model, "f16")).prefill(opening)
        with kvfold.Store(ram="4GiB") as store:
            store.put(f16, opening)
            store.flush()
            lossless = store.open(self._model, "lossless", [*opening, 0])
        assert lossless.get_seq_length() == len(opening)

        def reply(document: kvfold.Cache, prompt: list[int], draft: str | Drafter) -> list[int]:
            (cache := document.fork()).prefill(prompt[len(opening) : -1])
            speculator = Speculator.of(self._model, cache.state.kv_config, DraftConfig.parse(draft))
            options = {"max_new_tokens": LONG_REPLY_TOKENS, "constraint": SamplingParams(ignore_eos=True)}
            return generate_on_cache(
                self._model, self._tokenizer, prompt, cache, speculator=speculator, **options
            ).output.token_ids

        for prompt in itertools.chain(*zip(*prompts.values(), strict=True)):
            expected = KNOWN_REPLIES[tuple(prompt)] = reply(lossless, prompt, "auto")
            same.append(reply(f16, prompt, Known()) == expected)
            note(f"{sum(same)} of {len(same)}")
        print(f"{sum(same)} of {len(same)} replies of {LONG_REPLY_TOKENS} tokens are those of `f16`.")

    def _cold_rows(self, store: kvfold.Store, prompts: dict[str, list[list[int]]], rows: list[list[str]]) -> int:
        """Add a row for each kind's first prompt. Return the most bytes that `lossless` held while it decoded."""
        offloaded, held = Tally(), []
        with self._engine("offload+f16", store=store, draft=None) as engine, cold_files(engine):
            offloaded.run(engine, prompts["Quoting"][:1], max_tokens=COLD_STEPS, ignore_eos=True)
        for kind, each in prompts.items():
            with self._engine("lossless", store=store, share_prefixes=False) as engine, cold_files(engine):
                engine.loop.core.on_batch = lambda _, engine=engine: held.append(engine.loop.core.stats.running_bytes)
                (cold := Tally()).run(engine, each[:1], max_tokens=LONG_REPLY_TOKENS // 2, ignore_eos=True)
            rows.append([f"{kind}, cold, beside `offload+f16`", *cold.cells(offloaded)])
            note(str(rows[-1]))
        return max(held)


CASES = "text", "peer", "lossless", "same"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", default="q4", choices=["lossless", *PEER_WEIGHTS])
    parser.add_argument("--draft-model")
    parser.add_argument("--task", type=int, action="append", help="of `text`, by its row from 0; all by default")
    parser.add_argument("--flash", default="on", choices=["on", "off"], help="llama.cpp's flash attention")
    parser.add_argument("--prompts", type=int, default=20, help="of `lossless` and `same`")
    parser.add_argument("--store", type=Path, help="keeps the long prefill for another run")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    arguments = parser.parse_args()
    note(describe_machine())
    bench = Bench(arguments)
    for case in arguments.cases or CASES:
        getattr(bench, case)()


if __name__ == "__main__":
    main()
