"""Hostile requests against a real `kvfold serve`, whose address space is capped at 1 GiB above what it has when idle.

The model is a tiny random one with SmolLM2's tokenizer and a context of 131,072 tokens. Linux only.
"""

import contextlib
import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
import transformers

from kvfold.cli.output import print_table
from kvfold.utils.sizes import format_size

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADROOM = 1 << 30


def call(port: int, route: str, data: bytes | None = None) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if data else "GET", route, data)
        response = connection.getresponse()
        response.read()
        return response.status


def posting(route: str, body: object, clients: int = 1) -> Callable[[int], set[int]]:
    data = json.dumps(body, separators=(",", ":")).encode()

    def post(port: int) -> set[int]:
        with ThreadPoolExecutor(clients) as pool:
            return set(pool.map(lambda _: call(port, f"/v1/{route}", data), range(clients)))

    return post


def stalling(port: int) -> set[int]:
    def upload(_: int) -> int:
        with socket.create_connection(("127.0.0.1", port), timeout=100) as connection:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8000000\r\n\r\n"
            connection.sendall(head + b" " * 7_999_000)
            return int(connection.recv(100).split()[1])

    with ThreadPoolExecutor(40) as pool:
        return set(pool.map(upload, range(40)))


def cases() -> Iterator[tuple[str, Callable[[int], set[int]]]]:
    numbers = {"messages": [{"role": "user", "content": "12,345.67\n" * 730_000}]}
    yield "A message of 7 million digits and signs", posting("chat/completions", numbers)
    yield "Twelve of those at once", posting("chat/completions", numbers, 12)
    yield "A prompt of 8 million letters", posting("completions", {"prompt": "a" * 8_000_000})
    yield "2.6 million empty lists", posting("completions", {"prompt": [[]] * 2_600_000})
    yield "280,000 messages", posting("chat/completions", {"messages": [{"role": "user", "content": ""}] * 280_000})
    scored = {"prompt": [5] * 2000, "echo": True, "logprobs": 20}
    yield "2,000 ids scored 64 times", posting("completions", scored | {"n": 64})
    yield "The same 16 times, which is allowed", posting("completions", scored | {"n": 16})
    yield "Forty uploads of 8 MB that stall", stalling


@contextlib.contextmanager
def server() -> Iterator[tuple[psutil.Process, int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=131_072, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        for part in (tokenizer, transformers.LlamaForCausalLM(config)):
            part.save_pretrained(folder)
        command = [sys.executable, "-m", "kvfold", "serve", folder, "--port", "0", "--kv-memory", "128MiB"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                match = next(filter(None, (re.search(r":(\d+)/v1", line) for line in process.stderr)))
                threading.Thread(target=process.stderr.read, daemon=True).start()
                yield psutil.Process(process.pid), int(match[1])
            finally:
                process.kill()


def main() -> None:
    rows = []
    with server() as (process, port), ThreadPoolExecutor(1) as pool:
        posting("chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2})(port)
        idle = process.memory_info()
        process.rlimit(resource.RLIMIT_AS, (idle.vms + HEADROOM,) * 2)
        for name, case in cases():
            began, slowest, peak = time.perf_counter(), 0.0, 0
            attack = pool.submit(lambda case=case: (case(port), time.perf_counter()))
            while not attack.done():
                asked = time.perf_counter()
                assert call(port, "/health") == 200
                slowest, peak = max(slowest, time.perf_counter() - asked), max(peak, process.memory_info().rss)
                time.sleep(0.01)
            statuses, ended = attack.result()
            cells = ", ".join(map(str, sorted(statuses))), f"{ended - began:.2f}", f"{slowest:.2f}"
            rows.append([name, *cells, format_size(max(peak - idle.rss, 0))])
    print_table(["Request", "Status", "Seconds", "Slowest `/health`", "Above idle"], rows)


if __name__ == "__main__":
    main()
