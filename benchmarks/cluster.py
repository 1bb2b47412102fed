"""Replicas on a local Ray, beside one server and Ray's own router; and larger clusters in the simulator.

python benchmarks/cluster.py --dialogues mt_bench_101.jsonl --trace mooncake_conversation_trace.jsonl
"""

import argparse
import contextlib
import dataclasses
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.settings import EngineSettings
from kvfold.models.loading import load_tokenizer, open_source
from kvfold.server.app import Service
from kvfold.server.cluster import wire
from kvfold.server.cluster.launch import connected, deployed
from kvfold.server.cluster.settings import ClusterSettings
from kvfold.server.loopback import Client, served
from kvfold.server.server import answering
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = EngineSettings(model=MODEL, recipe="q4", kv_memory=512 << 20, dtype="float32", device="cpu")
DIALOGUES, AT_ONCE, OUTPUT_TOKENS = 32, 8, 16
TRANSFERRED_TOKENS = 4096

Ask = Callable[[list[int]], tuple[str, int]]
"""Returns the reply, and how many of the prompt's tokens were cached."""


@contextlib.contextmanager
def cluster(**shape: float) -> Iterator[Client]:
    service = Service("model", None, 1 << 26)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        deployed(ClusterSettings(engine=ENGINE, **shape), owns_ray=True) as gateway,
        answering(service, listener),
    ):
        service.attach(gateway)
        client = Client(listener.getsockname()[1])
        client.counts = gateway._counts
        yield client


@contextlib.contextmanager
def router() -> Iterator[Ask]:
    def ask(ids: list[int]) -> tuple[str, int]:
        *events, last = client.events("/v1/completions", prompt=ids, max_tokens=OUTPUT_TOKENS)
        text = "".join(event["choices"][0]["text"] for event in events)
        return text, last["usage"]["prompt_tokens_details"]["cached_tokens"]

    with cluster(replicas=2) as client:
        yield ask


@contextlib.contextmanager
def default_router() -> Iterator[Ask]:
    """The same two replicas in one deployment, where Serve sends a request to the shorter of two queues."""
    from ray import serve

    from kvfold.server.cluster.replica import Replica

    def ask(ids: list[int]) -> tuple[str, int]:
        request = {"ids": ids, "continues_text": True, "is_streamed": False, "may_fetch": True, "prefill_replica": None}
        options = wire.plain_options(SamplingParams(max_tokens=OUTPUT_TOKENS))
        reply = wire.output_of(dict(handle.answer.remote(request | {"options": options}))["end"][1])
        return reply.text, reply.cached_tokens

    serve.start(proxy_location="Disabled")
    deployment = serve.deployment(Replica, num_replicas=2, max_ongoing_requests=1 << 20)
    handle = serve.run(deployment.bind(dataclasses.asdict(ENGINE), 2), name="peer", route_prefix=None)
    handle = handle.options(stream=True)
    try:
        yield ask
    finally:
        serve.delete("peer")


def turns(arguments: argparse.Namespace) -> None:
    """A later turn has found its cache if it reuses the whole prompt of the turn before, but for its last token.

    Between its turns a user waits for others. One who asks again at once finds its own replica's queue the shorter, by
    the request that has just left it, and so any router would seem to know of caches.
    """
    tokenizer, lines, rows = load_tokenizer(open_source(MODEL)), read_text(arguments.dialogues).splitlines(), []
    dialogues = [[turn["user"] for turn in json.loads(line)["history"]] for line in lines[:: len(lines) // DIALOGUES]]
    system = {"role": "system", "content": sample_text()[:1000]}

    def talk(questions: list[str]) -> list[tuple[bool, int, int]]:
        messages, before, results = [system], 0, []
        for question in questions:
            messages.append({"role": "user", "content": question})
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            answer, cached = at_once.submit(ask, ids).result()
            messages.append({"role": "assistant", "content": answer})
            results.append((cached >= before - 1, cached, len(ids)))
            before = len(ids)
        return results[1:]

    for name, start in (("kvfold's conductor", router), ("Ray's default", default_router)):
        with start() as ask, ThreadPoolExecutor(DIALOGUES) as users, ThreadPoolExecutor(AT_ONCE) as at_once:
            later = [turn for dialogue in users.map(talk, dialogues[:DIALOGUES]) for turn in dialogue]
        hits, cached, asked = map(sum, zip(*later, strict=True))
        rows.append([name, f"{hits} of {len(later)}", f"{cached / asked:.1%}"])
    print_table(["Router", "Later turns that find their cache", "Of their tokens"], rows)


def _text_ids() -> list[int]:
    return load_tokenizer(open_source(MODEL))(sample_text()[:100_000], verbose=False).input_ids


def latency(arguments: argparse.Namespace) -> None:
    """One request at a time. Every engine has one thread, and the three servers take turns."""

    ids, seconds = _text_ids(), {}
    with contextlib.ExitStack() as stack:
        clients = {
            "One server": stack.enter_context(served(stack.enter_context(ENGINE.engine()))),
            "Two replicas": stack.enter_context(cluster(replicas=2, replica_cpus=0.5)),
            "Prefill and decode apart": stack.enter_context(
                cluster(prefill_replicas=1, decode_replicas=1, replica_cpus=0.5)
            ),
        }
        torch.set_num_threads(1)
        for turn in range(21):
            for name, client in clients.items():
                began, times = time.perf_counter(), client(ids[128 * turn : 128 * (turn + 1)], 9)
                seconds.setdefault(name, []).append((times[0] - began, (times[-1] - times[0]) / 8))
    rows = []
    for name, pairs in seconds.items():
        added = [(a - c, b - d) for (a, b), (c, d) in zip(pairs[1:], seconds["One server"][1:], strict=True)]
        medians = (statistics.median(pair[part] for pair in times) for part in (0, 1) for times in (pairs[1:], added))
        rows.append([name, *(f"{1000 * median:.0f}" for median in medians)])
    print_table(["Server", "First token ms", "Added", "Between tokens ms", "Added"], rows)


def handover(arguments: argparse.Namespace) -> None:
    with cluster(prefill_replicas=1, decode_replicas=1) as client:
        client(_text_ids()[: TRANSFERRED_TOKENS + 1], 1)
        moved = client.counts["handover_bytes"]

    plain = kvfold.plan(MODEL, TRANSFERRED_TOKENS).bytes_16bit
    print(
        f"{TRANSFERRED_TOKENS:,} tokens of q4 move {format_size(moved)}: {plain / moved:.2f}x below their 16-bit bytes."
    )


def simulated(arguments: argparse.Namespace) -> None:
    """The whole trace, at a rate for each replica that least-loaded routing can just keep up with."""
    for replicas in (8, 64):
        options = ["--replicas", replicas, "--routing", "all", "--rate", arguments.rate * replicas]
        subprocess.run([sys.executable, "-m", "kvfold", "simulate", arguments.trace, *map(str, options)], check=True)


def main() -> None:
    cases = {case.__name__: case for case in (simulated, turns, latency, handover)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--dialogues", type=Path, help="MT-Bench-101's JSON lines")
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--rate", type=float, default=0.35, help="requests a second, for each simulated replica")
    arguments = parser.parse_args()
    names, missing = (
        arguments.cases or list(cases),
        {"simulated": not arguments.trace, "turns": not arguments.dialogues},
    )
    note(describe_machine())
    with connected(None) if names != ["simulated"] else contextlib.nullcontext():
        for name in names:
            note(f"\n{name}\n")
            if missing.get(name):
                print("Its file was not given.")
            else:
                cases[name](arguments)


if __name__ == "__main__":
    main()
