"""The prefix store beside a fresh prefill, and beside `torch.save` of the stock cache. It starts a Redis of its own.

python benchmarks/store.py --text wikitext2_test.txt --trace conversation_trace.jsonl
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache

from kvfold import Cache, Recipe, Store
from kvfold.cache.store.chains import Chain
from kvfold.cache.store.disk import DiskTier
from kvfold.cache.store.index import Entry, Index
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import differences_between, passages
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.utils.paths import cache_directory
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODEL, CONTEXT, STEPS, REPEATS, QUEUE = "HuggingFaceTB/SmolLM2-135M-Instruct", 7680, 128, 3, 1000
QUESTIONS = ["\n\nWhat is this text about?", "\n\nWho is named first in the text above, and why?"]


@contextlib.contextmanager
def redis_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


@torch.no_grad()
def in_new_process(ids, source):
    """With the model loaded and its weights paged in: the tokens found, and the seconds to open and to a token."""
    model, ids = load(MODEL, "float32")[0], torch.tensor(ids)
    model(ids[:, :8])

    def opened():
        if isinstance(source, dict):
            return Store(**source).open(model, "q4", ids)
        if source is None:
            return Cache(model, "q4")
        if source.suffix == ".pt":
            return DynamicCache(
                [(keys.float(), values.float()) for keys, values in torch.load(source, weights_only=True)]
            )
        return Cache.load(model, source)

    cache, opening = timed(opened)
    held = cache.get_seq_length()
    return (
        held,
        opening,
        opening
        + timed(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=1))[1],
    )


class Benchmarks:
    def __init__(self, arguments, directory):
        self.arguments, self.directory = arguments, directory
        self.model, self.tokenizer = load(MODEL, "float32")
        self.text = read_text(arguments.text) if arguments.text else sample_text()
        self.shared = SharedPrefill(self.model, self.tokenizer)

    def hit(self):
        text = passages(self.model, self.tokenizer, self.text, 1, CONTEXT + STEPS)
        first, second = (torch.cat([text[:, :CONTEXT], self.shared.encode(asked)], dim=1) for asked in QUESTIONS)
        recording, files = self.shared.record(text[:, :CONTEXT]), {}
        for name, dtype in (("float32", torch.float32), ("16-bit", torch.float16)):
            layers = [
                [tensor[:, 0].to(dtype, copy=True) for tensor in (layer.keys, layer.values)]
                for layer in recording.layers.values()
            ]
            torch.save(layers, files.setdefault(f"`torch.load`, {name}", self.directory / f"{name}.pt"))
        self.shared.fill(Recipe.parse("q4"), recording).save(
            files.setdefault("`Cache.load`", self.directory / "q4.safetensors")
        )
        with redis_server() as url:
            with Store(disk=self.directory / "kv") as store:
                self.fidelity(store, recording, text, first)
            with Store(disk=self.directory / "q4", redis=url) as store:
                self.ask(store, "q4", recording, first)
                store.flush()
                sizes = {f"Store, {tier}": size for tier, size in store.stats().bytes_by_tier.items()}
            del recording, layers
            os.sync()
            sizes |= {name: path.stat().st_size for name, path in files.items()}
            sources = {
                "Fresh prefill": None,
                "Store, disk": {"disk": self.directory / "q4"},
                "Store, redis": {"redis": url},
            }
            sources |= files
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:

                def measure(source):
                    return processes.submit(in_new_process, second.tolist(), source).result()

                rounds = [
                    {name: measure(source) for name, source in sources.items() if source or not turn}
                    for turn in range(REPEATS)
                ]
        rows = []
        for name in sources:
            held, opening, total = np.median([round_[name] for round_ in rounds if name in round_], axis=0)
            figures = f"{held:,.0f}", f"{opening:.2f}", f"{total:.2f}", f"{rounds[0]['Fresh prefill'][2] / total:.0f}x"
            rows.append([name, format_size(sizes[name]) if name in sizes else "", *figures])
        print_table(["From", "Stored", "Tokens found", "Open, s", "First token, s", "Sooner"], rows)

    def ask(self, store, recipe, recording, ids):
        cache = self.shared.fill(Recipe.parse(recipe), recording)
        store.put(cache, self.model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=32))

    def fidelity(self, store, recording, text, first):
        """The document was stored with a question and an answer, and now goes on as the true text does."""

        def steps(cache):
            if cache.get_seq_length() < CONTEXT:
                cache.prefill(text[:, cache.get_seq_length() : CONTEXT])
            return torch.cat([self.model(token, cache=cache).logits[0] for token in text[:, CONTEXT:].split(1, dim=1)])

        rows, expected = [], steps(self.shared.fill(Recipe(), recording))
        for recipe in ("exact", "q4", "recall"):
            self.ask(store, recipe, recording, first)
            kl, _, errors = differences_between(
                expected, steps(store.open(self.model, recipe, text[:, : CONTEXT + 1]))
            ).T
            rows.append([f"`{recipe}`", f"{kl.mean().abs():.4f}", f"{errors.max():.1e}"])
        print_table(["After a hit", "KL from a fresh `exact`", "Furthest logit"], rows)
        print()

    def miss(self):
        """Each request's write is waited for and counted."""
        seconds = {False: 0.0, True: 0.0}
        with Store(disk=self.directory / "misses") as store:

            def request(ids, stores):
                cache = store.open(self.model, "q4", ids) if stores else Cache(self.model, "q4")
                output = self.model.generate(ids, cache=cache, min_new_tokens=32, max_new_tokens=32)
                if stores:
                    store.put(cache, output)
                    store.flush()

            for turn, ids in enumerate(passages(self.model, self.tokenizer, self.text, 11, 1024).split(1)):
                for stores in (turn % 2 == 0, turn % 2 == 1):
                    seconds[stores] += timed(lambda: request(ids, stores))[1] * (turn > 0)  # noqa: B023
            print(f"{store.stats().hits} hits. {seconds[False]:.1f} s without a store, {seconds[True]:.1f} s with one.")

    def lookup(self):
        """Texts of 125 blocks, in the index that the disk tier keeps. Hashing is not counted."""
        tiers, times = {}, {10_000: [], 100_000: []}
        for count in times:
            chains = [Chain(number.to_bytes(4), np.arange(8000), 0, 64).blocks for number in range(count // 125)]
            tiers[count] = DiskTier(self.directory / str(count), None), chains
            with tiers[count][0].index() as index, index.transaction():
                for moment, keys in enumerate(chains):
                    index.insert(
                        (Entry(key, 400_000, 64 * depth, f"{MODEL}\tq4") for depth, key in enumerate(keys)), moment
                    )
        for turn in np.random.default_rng(0).integers(800, size=2000):
            for count, (tier, chains) in tiers.items():
                times[count].append(timed(lambda: tier.present(chains[turn % len(chains)]))[1])  # noqa: B023
        print_table(
            ["Blocks", "Look-up, ms"],
            ([f"{count:,}", f"{1000 * statistics.mean(seconds):.3f}"] for count, seconds in times.items()),
        )

    def trace(self):
        if not self.arguments.trace:
            print("Give --trace, Mooncake's conversation_trace.jsonl.")
            return
        lines = read_text(self.arguments.trace).splitlines()
        requests = [Chain(b"", np.array(json.loads(line)["hash_ids"]), 0, 1).blocks for line in lines]
        total, rows = sum(map(len, requests)), []
        for capacity in (2_000, 10_000, 30_000, 100_000, total):
            hits = [replay(requests, capacity, queue) for queue in (0, QUEUE // 10, QUEUE)]
            rows.append(
                [
                    f"{capacity:,}" if capacity < total else "unbounded",
                    *(f"{count:,} ({count / total:.1%})" for count in hits),
                ]
            )
        print_table(["Capacity, blocks", "LRU", f"A queue of {QUEUE // 10}", f"A queue of {QUEUE:,}"], rows)


def replay(requests, capacity, queue):
    index, hits, hints, coming = Index(), 0, {}, {}
    for place, keys in enumerate(requests[:queue]):
        for key in keys:
            coming.setdefault(key, []).append(place)
            hints[key] = coming[key][0]
    for place, keys in enumerate(requests):
        if queue:
            for key in requests[place + queue] if place + queue < len(requests) else ():
                coming.setdefault(key, []).append(place + queue)
                hints[key] = coming[key][0]
            for key in keys:
                del coming[key][0], hints[key]
                if coming[key]:
                    hints[key] = coming[key][0]
        held = index.present(keys)
        hits += next((depth for depth, key in enumerate(keys) if key not in held), len(keys))
        with index.transaction():
            index.admit(capacity, [Entry(key, 1, depth) for depth, key in enumerate(keys)], [], hints)
    return hits


if __name__ == "__main__":
    cases = ["hit", "miss", "lookup", "trace"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--trace", type=Path)
    note(describe_machine())
    cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_directory()) as scratch, torch.no_grad():
        benchmarks = Benchmarks(parser.parse_args(), Path(scratch))
        for case in benchmarks.arguments.cases or cases:
            note(f"\n{case}\n")
            getattr(benchmarks, case)()
