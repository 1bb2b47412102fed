"""`recall`, `offload` and `quest` beside the stock cache.    (Linux, as it reads /proc)

python benchmarks/placement.py --text wikitext2_test.txt
"""

import argparse
import os
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from growth import anonymous_bytes
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from kvfold import Cache, Recipe
from kvfold.cache.layer_tokens import LayerTokens
from kvfold.cache.limits import unlimited
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import baseline_cache_bytes, differences_between, passages
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.recall import measure_recall
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

CONTEXT, STEPS, TURN, COLD_STEPS = 7680, 128, 8, 8
RECIPES = [
    "q4",
    "recall",
    "recall(reuse=true)",
    "recall(bits=2)",
    "recall+q8",
    "quest(top=256)",
    "quest",
    "offload",
    "offload(near=true)",
]


def workers(cache):
    worker_pool = cache.state.kv_cache._offload_backends[0].worker_pool if isinstance(cache, Cache) else None
    return list(worker_pool.workers.values()) if worker_pool else []


def processes(cache):
    return ["self", *(worker.process.pid for worker in workers(cache))]


def counters(cache):
    """The system's own counts of reads, and the bytes that have crossed to and from workers."""
    total = Counter(link=sum(worker.link.bytes_moved for worker in workers(cache)))
    for process in processes(cache):
        lines = Path(f"/proc/{process}/io").read_text().splitlines()
        total.update({name: int(count) for name, count in (line.split(":") for line in lines)})
    return total


def spill_files(cache):
    directories = [path.resolve() for path in cache.state.kv_config.directories] if isinstance(cache, Cache) else []
    offload_segments = cache.state.kv_cache.groups[0].keys.pool.offload_segments if directories else []
    links = [
        Path(f"/proc/self/fd/{offload_segment.backing.fileno()}")
        for offload_segment in offload_segments
        if offload_segment.backing.place == "file"
    ]
    for process in processes(cache)[1:]:
        links += [link for link in Path(f"/proc/{process}/fd").iterdir() if link.readlink().parent in directories]
    for link in links:
        with link.open("rb", buffering=0) as file:
            yield file


def drop_from_system_cache(cache):
    for file in spill_files(cache):
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bring_into_system_cache(cache):
    """Some systems take back idle pages within seconds, even with RAM to spare."""
    buffer = bytearray(1 << 20)
    for file in spill_files(cache):
        os.fsync(file.fileno())
        while file.readinto(buffer):
            pass


class Benchmarks:
    def __init__(self, arguments):
        self.arguments = arguments
        self.model, self.tokenizer = load(arguments.model, "float32")
        self.text = read_text(arguments.text) if arguments.text else sample_text()
        self.shared = SharedPrefill(self.model, self.tokenizer, arguments.spill_dir)

    def steps(self, cache, ids):
        before, began = counters(cache), time.perf_counter()
        logits = torch.cat([self.model(token, cache=cache).logits[0] for token in ids.split(1, dim=1)])
        seconds = time.perf_counter() - began
        return logits, Counter(seconds=seconds) + counters(cache) - before

    def filled(self, ids, recipes):
        recording, stock = self.shared.record(ids), DynamicCache(config=self.model.config)
        for layer, tokens in recording.layers.items():
            stock.update(tokens.keys[:, 0], tokens.values[:, 0], layer)
        return {"DynamicCache": stock} | {name: self.shared.fill(Recipe.parse(name), recording) for name in recipes}

    def decode(self):
        warm, differences = defaultdict(list), defaultdict(list)
        for ids in passages(self.model, self.tokenizer, self.text, self.arguments.samples, CONTEXT + STEPS).split(1):
            caches = self.filled(ids[:, :CONTEXT], ["exact", *(self.arguments.recipe or RECIPES)])
            sizes = {name: cache.stats() for name, cache in caches.items() if isinstance(cache, Cache)}
            baseline_bytes, used = baseline_cache_bytes(caches["DynamicCache"]), defaultdict(Counter)
            for turn in ids[:, CONTEXT:].split(TURN, dim=1):
                results = {}
                for name, cache in caches.items():
                    bring_into_system_cache(cache)
                    results[name] = self.steps(cache, turn)
                for name, (logits, counts) in results.items():
                    used[name] += counts
                    differences[name].append(differences_between(results["exact"][0], logits))
            for name in caches:
                warm[name].append(used[name])
        rows = []
        for name, runs in warm.items():
            size = sizes[name].bytes if name in sizes else baseline_bytes
            ratios = [base["seconds"] / run["seconds"] for base, run in zip(warm["DynamicCache"], runs, strict=True)]
            rows.append(
                [
                    f"`{name}`",
                    format_size(size),
                    f"{next(iter(sizes.values())).bytes_16bit / size:.1f}x",
                    f"{1000 * statistics.median(run['seconds'] for run in runs) / STEPS:.1f}",
                    f"{statistics.median(ratios):.2f}x",
                    bootstrap([block[:, 0].abs().tolist() for block in differences[name]]).text(".4f"),
                    f"{torch.cat(differences[name])[:, 2].max():.1e}",
                ]
            )
        print_table(["Cache", "Size", "Below 16-bit", "Step ms", "Speed-up", "KL", "Furthest logit from `exact`"], rows)
        print()
        self.traffic({name: caches[name] for name in sizes if sizes[name].offloaded_bytes}, warm, ids)

    def traffic(self, caches, warm, ids):
        rows = []
        for name, cache in caches.items():
            cold, used = Counter(), warm[name][-1]
            for token in ids[:, :COLD_STEPS].split(1, dim=1):
                drop_from_system_cache(cache)
                cold += self.steps(cache, token)[1]
            rows.append(
                [
                    f"`{name}`",
                    format_size(cache.stats().offloaded_bytes),
                    format_size(used["rchar"] / STEPS),
                    f"{used['syscr'] / STEPS:,.0f}",
                    format_size(cold["read_bytes"] / COLD_STEPS),
                    f"{1000 * cold['seconds'] / COLD_STEPS:.0f}",
                ]
            )
        print_table(["Cache", "Offloaded", "Read a step", "Reads", "Cold: from the disk", "Cold: step ms"], rows)

    def keys(self):
        recipes = [Recipe.parse(name) for name in ("exact", "recall", "quest(top=256)", "snapkv(keep=0.125)")]
        ids = passages(self.model, self.tokenizer, self.text, 6, 2000)
        results = measure_recall(self.shared, recipes, ids, 0, lambda share: None)
        print_table(
            ["Recipe", *(f"{task.task}, {task.question}" for task in results[recipes[0]])],
            (
                [f"`{recipe}`", *(f"{task.overall.mean * task.overall.n:.0f}/{task.overall.n}" for task in tasks)]
                for recipe, tasks in results.items()
            ),
        )

    def link(self):
        rows = []
        for length in (128, 1024, 4096):
            ids = passages(self.model, self.tokenizer, self.text, 1, length + 33)
            cache = self.filled(ids[:, :length], ["offload(near=true)"])["offload(near=true)"]
            self.steps(cache, ids[:, length : length + 1])  # which sends the page tables, once
            rows.append([f"{length:,}", f"{self.steps(cache, ids[:, -32:])[1]['link'] / 32:,.0f}"])
        print_table(["Tokens", "Bytes to and from the worker, a step"], rows)

    def long(self):
        """Llama-3-8B's attention in four layers, filled directly with random keys and values."""
        length, chunk, layers = 131072, 2048, 4
        shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": layers}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, **shape)).eval()

        def fill(recipe, length):
            cache = Cache(model, recipe, spill_dirs=self.arguments.spill_dir)
            valid, budget = np.ones((1, chunk), bool), unlimited(1, True)
            for _ in range(length // chunk):
                cache.state.kv_cache.store(
                    0, None, LayerTokens(*torch.randn(2, 1, layers, 8, chunk, 128)), valid, budget
                )
                cache.state.kv_cache.advance(valid, budget)
            model(torch.ones(1, 1, dtype=torch.long), cache=cache)
            return cache

        def attend(cache):
            queries, (keys, values) = torch.randn(layers, 1, 32, 1, 128), torch.randn(2, 1, 8, 1, 128)
            began = time.perf_counter()
            run = cache.state.kv_cache.plan_group(0, np.array([[0, 0, 1]]))
            for layer in range(layers):
                run(layer, queries[layer], keys, values, scale=128**-0.5)
            return 1000 * (time.perf_counter() - began)

        caches, growth = {}, {}
        for recipe in ("q4", "recall"):
            fill(recipe, chunk)  # the libraries' own buffers are not the cache's
            before = anonymous_bytes()
            caches[recipe] = fill(recipe, length)
            growth[recipe] = anonymous_bytes() - before
        rounds = []
        for _ in range(STEPS // TURN):
            bring_into_system_cache(caches["recall"])
            rounds += [{name: attend(cache) for name, cache in caches.items()} for _ in range(TURN)]
        times = {name: statistics.mean(round_[name] for round_ in rounds) for name in caches}
        print_table(
            ["Recipe", "Stats.bytes", "Process growth", "Below 16-bit", "Attention ms", "Speed-up"],
            (
                [
                    f"`{name}`",
                    *map(format_size, (cache.stats().bytes, growth[name])),
                    f"{cache.stats().bytes_16bit / growth[name]:.1f}x",
                    f"{times[name]:.1f}",
                    f"{times['q4'] / times[name]:.2f}x",
                ]
                for name, cache in caches.items()
            ),
        )


if __name__ == "__main__":
    cases = ["decode", "keys", "link", "long"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--recipe", action="append", help="for the decode case, instead of the usual ones")
    parser.add_argument("--samples", type=int, default=3, help="passages for the decode case")
    parser.add_argument("--spill-dir", type=Path)
    benchmarks = Benchmarks(parser.parse_args())
    note(describe_machine())
    for case in benchmarks.arguments.cases or cases:
        note(f"\n{case}\n")
        with torch.no_grad():
            getattr(benchmarks, case)()
