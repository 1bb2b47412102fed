"""How step time and memory grow with the context, and whether `Stats.bytes` is what the process really grows by.

python benchmarks/growth.py    (Linux, as it reads /proc)
"""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size

CHUNK = 512
STEPS = 128


def anonymous_bytes() -> int:
    """After the C heap has returned what the activations left free in it. The cache's pages are not on that heap."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def feed(model: PreTrainedModel, cache: kvfold.Cache, tokens: int, chunk: int) -> None:
    for ids in torch.randint(model.config.vocab_size, (1, tokens)).split(chunk, dim=1):
        model(ids, cache=cache, logits_to_keep=1)


def step_ms(model: PreTrainedModel, cache: kvfold.Cache) -> float:
    cache = cache.fork()
    began = time.perf_counter()
    feed(model, cache, STEPS, 1)
    return 1000 * (time.perf_counter() - began) / STEPS


@torch.no_grad()
def grow(model: PreTrainedModel, lengths: list[int], timed: bool) -> None:
    feed(model, kvfold.Cache(model, "q4"), 2 * CHUNK + 1, CHUNK)  # the libraries' own buffers are not the cache's
    before = anonymous_bytes()
    cache, rows, forks = kvfold.Cache(model, "q4"), [], []
    for length in lengths:
        feed(model, cache, length - cache.get_seq_length(), CHUNK)
        stats, growth = cache.stats(), anonymous_bytes() - before
        rows.append(
            [
                f"{length:,}",
                format_size(stats.bytes),
                f"{stats.ratio:.2f}x",
                format_size(growth),
                f"{growth / stats.bytes:.2f}",
            ]
        )
        forks.append(cache.fork())
    header = ["Tokens", "Stats.bytes", "Below 16-bit", "Process growth", "Growth / bytes"]
    if timed:
        header.append("Step ms")
        rounds = [[step_ms(model, fork) for fork in forks] for _ in range(5)]
        for row, times in zip(rows, zip(*rounds, strict=True), strict=True):
            row.append(f"{statistics.median(times):.2f}")
    print_table(header, rows)
    del cache, forks
    print(f"\nLeft once the cache is deleted: {format_size(anonymous_bytes() - before)}\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    note(describe_machine())
    grow(load("HuggingFaceTB/SmolLM2-135M-Instruct", "float32")[0], [7680], timed=False)
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=131072,
    )
    grow(LlamaForCausalLM(config).eval(), [10_000, 20_000, 40_000, 60_000, 80_000], timed=True)
