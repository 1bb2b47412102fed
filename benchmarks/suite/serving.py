"""`kvfold serve` beside llama.cpp's server, both with 4-bit weights of the 1.7B model, through the `openai` client."""

import colorsys
import inspect
import re
import sys
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import torch

import kvfold
from benchmarks.llama_peer.client import PEER, PINNED, Worker, gguf_file
from benchmarks.record import LARGE, Inputs, Json, Record, timed
from benchmarks.servers import started
from benchmarks.tables import table
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text

CLIENTS, TURNS, DOCUMENT_TOKENS, TURN_TOKENS, SLOT_TOKENS = 4, 3, 600, 32, 1024
EDITS = {textwrap.indent: "Rename prefix to margin", colorsys.rgb_to_hls: "Rename maxc to largest and minc to smallest"}
CHATS = "Tell me why the sky is blue.", "Tell me how to bake bread."
QUESTIONS = "Summarise this text.", "Who is named in it?", "What happens next?"
_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 16"
PEER_SETTINGS = {
    "flash, n-gram drafts": f"--flash-attn on {_NGRAMS}",
    "no flash, n-gram drafts": f"--flash-attn off {_NGRAMS}",
    "flash": "--flash-attn on",
    "no flash": "--flash-attn off",
}
RECIPES = "f16", "q4"


def session(command: Sequence[object], environment: dict[str, str], documents: list[str]) -> Json:
    """Each task is timed at the client, from its first request to its last reply."""

    def ask(messages: list[Json], tokens: int) -> int:
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=tokens, temperature=0)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return reply.usage.completion_tokens

    def one_by_one(texts: Sequence[str], tokens: int) -> tuple[int, float]:
        return timed(lambda: sum(ask([{"role": "user", "content": text}], tokens) for text in texts))

    def converse(document: str) -> int:
        messages, tokens = [{"role": "system", "content": document}], 0
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            tokens += ask(messages, TURN_TOKENS)
        return tokens

    request = "```python\n{}```\n\n{} in this function, and change nothing else. Reply with the whole function."
    edits = [request.format(inspect.getsource(function), change) for function, change in EDITS.items()]
    began = time.perf_counter()
    with started(command, environment) as (url, pid), ThreadPoolExecutor(CLIENTS) as clients:
        result = {"start_s": time.perf_counter() - began}
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        one_by_one(["Hello."], 4)
        result |= {"chat": one_by_one(CHATS, 64), "edit": one_by_one(edits, 160)}
        result["crowd"] = timed(lambda: sum(clients.map(converse, documents)))
        return result | {"peak": 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])}


def measure(record: Record, inputs: Inputs) -> None:
    tokenizer = kvfold.load_tokenizer(LARGE)
    ids = tokenizer.encode(read_text(inputs.text)[:20_000], add_special_tokens=False)
    documents = [tokenizer.decode(ids[client * DOCUMENT_TOKENS :][:DOCUMENT_TOKENS]) for client in range(CLIENTS)]
    kvfold.load_model(LARGE, weights="q4")  # so that each server finds its weights quantised
    peer = [PEER / "server/bin/llama-server", "--model", gguf_file(Worker(), LARGE, "Q4_0"), "--offline"]
    peer += ["--parallel", CLIENTS, "--ctx-size", CLIENTS * SLOT_TOKENS, "--threads", torch.get_num_threads()]
    peer += ["--no-kv-unified", "--load-mode", "none", "--cache-ram", 0]
    for recipe in RECIPES:
        ours = [sys.executable, "-m", "kvfold", "serve", LARGE, "--weights", "q4", "--recipe", recipe]
        record.keep(recipe, session, ours, {}, documents)
    for name, options in PEER_SETTINGS.items():
        record.keep(name, session, [*peer, *options.split()], PINNED, documents)


def tables(measured: Json) -> dict[str, str]:
    def rate(task: str) -> tuple:
        return max, lambda result: result[task][0] / result[task][1], "{:.1f} tokens/s".format

    figures = {
        "Open chat": rate("chat"),
        "Editing code": rate("edit"),
        f"{CLIENTS} clients, each with a document": rate("crowd"),
        "Start-up": (min, lambda result: result["start_s"], "{:.1f} s".format),
        "Peak memory": (min, lambda result: result["peak"], format_size),
    }
    rows = []
    for name, (choose, figure, text) in figures.items():
        theirs = {setting: figure(measured[setting]) for setting in PEER_SETTINGS}
        best = choose(theirs, key=theirs.get)
        rows.append([name, text(theirs[best]), *(text(figure(measured[recipe])) for recipe in RECIPES), best])
    header = "", "llama.cpp", "kvfold, 16-bit cache", "kvfold, `q4` cache", "llama.cpp's best setting"
    return {"serving": table(header, rows)}
