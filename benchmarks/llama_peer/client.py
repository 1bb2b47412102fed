"""The whole step beside llama.cpp, built natively, with the same 16-bit weights and as many threads.

make build/llama/.installed
python benchmarks/llama.py --text wikitext2_test.txt
"""

import argparse
import functools
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from torch import Tensor

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation import bench
from kvfold.tools.evaluation.bench import baseline_cache_bytes
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PEER, SCRIPTS = Path("build/llama"), Path(__file__).parent / "llama_peer"
Setting = tuple[str, str, str, int]
"""The weights, the cache, the attention, and how many of a prompt's tokens it prefills at once."""
PEER_CHUNK = 512  # its default
SETTINGS = [
    *itertools.product(["F16"], ["f16", "q8_0", "q4_0"], ["flash", "no flash"], [PEER_CHUNK]),
    # Without instructions for them, these are slower than f16.
    *itertools.product(
        ["BF16"] * ("bf16" in Path("/proc/cpuinfo").read_text()), ["f16"], ["flash", "no flash"], [PEER_CHUNK]
    ),
]
PREFILL_SETTINGS = [*(setting for setting in SETTINGS if setting[1] == "f16"), ("F16", "f16", "flash", 1024)]
SHAPES = {"short": (1, 128), "long": (1, 7680), "batch": (8, 2048)}
STEPS, TURN_STEPS, PREFILL_TOKENS = 64, 8, 4096
_MOST_PEER_LOSS = 1e-3
_SETTLING_SECONDS = 0.05  # for the other process's threads to stop spinning


class Worker:
    def __init__(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # Unless they are pinned, its spinning threads at times share a core, and take ten times as long.
        environment = os.environ | {"OMP_PROC_BIND": "true"}
        self._process = subprocess.Popen(
            [PEER / "bin/python", SCRIPTS / "worker.py"], text=True, env=environment, **pipes
        )

    def __call__(self, function: str, **options: object) -> Any:
        print(json.dumps([function, options]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def gguf_file(worker: Worker, model: str, weights: str) -> Path:
    """Return the model in a GGUF type such as F16 or Q4_K_M, as llama.cpp's own converter and quantiser write it."""
    if not (path := PEER / f"{Path(model).name}-{weights}.gguf").exists():
        unfinished = path.with_suffix(".part")
        if weights in ("F16", "BF16"):
            folder = huggingface_hub.snapshot_download(
                model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]
            )
            options = "--outtype", weights.lower(), "--outfile", unfinished
            subprocess.run([sys.executable, PEER / "source/convert_hf_to_gguf.py", folder, *options], check=True)
        else:
            worker("quantize", source=str(gguf_file(worker, model, "F16")), target=str(unfinished), kind=weights)
        unfinished.rename(path)
    return path


class Theirs:
    def __init__(self, worker: Worker, model: str, setting: Setting, rows: int, tokens: int) -> None:
        weights, cache, attention, chunk = setting
        quantised = "cache" if cache == "f16" or attention == "flash" else "keys"  # it then refuses such values
        self.name, self._worker = f"llama.cpp, {weights} weights, {cache} {quantised}, {attention}", worker
        self.name += f", {chunk} at once" * (chunk != PEER_CHUNK)
        self.path = gguf_file(worker, model, weights)
        sizes = {"rows": rows, "tokens": tokens, "threads": torch.get_num_threads(), "chunk": chunk}
        worker("create", name=self.name, path=str(self.path), cache=cache, flash=attention == "flash", **sizes)

    def prefill(self, ids: Tensor) -> tuple[float, int]:
        return self._worker("prefill", name=self.name, ids=ids.tolist())

    def fill(self, ids: Tensor, tokens: int) -> None:
        self._worker("fill", name=self.name, ids=ids.tolist(), tokens=tokens)

    def extend(self, ids: Tensor) -> float:
        return self._worker("extend", name=self.name, ids=ids.tolist())

    def logits(self, ids: Tensor) -> Tensor:
        self._worker("all_logits", name=self.name, ids=ids.tolist(), path=str(PEER / "logits.npy"))
        return torch.from_numpy(np.load(PEER / "logits.npy"))

    def decode(self, ids: Tensor) -> tuple[Tensor, float]:
        seconds = self._worker("decode", name=self.name, ids=ids.tolist(), path=str(PEER / "logits.npy"))
        return torch.from_numpy(np.load(PEER / "logits.npy")), seconds

    def close(self) -> None:
        self._worker("close", name=self.name)


class Ours:
    """Every row has the same text, as the peer's have, and bytes of its own."""

    def __init__(self, name: str, model: torch.nn.Module, make: Callable[[], transformers.Cache], rows: int) -> None:
        self.name, self._model, self._make, self._rows = name, model, make, rows

    def prefill(self, ids: Tensor) -> tuple[float, int]:
        cache = self._cache = self._make()
        if isinstance(cache, kvfold.Cache):
            return bench.timed_pass(self._model, ids.expand(self._rows, -1), cache)[1], cache.stats().bytes
        seconds = bench.timed_pass(self._model, ids[None], cache)[1]
        cache.batch_repeat_interleave(self._rows)
        return seconds, baseline_cache_bytes(cache)

    def decode(self, ids: Tensor) -> tuple[Tensor, float]:
        passes = [bench.timed_pass(self._model, token.expand(self._rows, 1), self._cache) for token in ids]
        return torch.stack([logits[-1] for logits, _ in passes]), sum(seconds for _, seconds in passes)

    def close(self) -> None:
        del self._cache


class Race:
    def __init__(self, name: str, worker: Worker, arguments: argparse.Namespace) -> None:
        self._name, self._worker, self._arguments = name, worker, arguments
        self._size = Path(name).name.removesuffix("-Instruct")
        self._model, tokenizer = load(name, "float32")
        self._stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        text = read_text(arguments.text) if arguments.text else sample_text()
        self._ids = bench.passages(self._model, tokenizer, text, 1, 8000)[0]

    def _contenders(self, rows: int, tokens: int, settings: list[Setting]) -> list[Ours | Theirs]:
        racers: list[Ours | Theirs] = [Ours("transformers, float32", self._stock, transformers.DynamicCache, rows)]
        for recipe in self._arguments.recipe or ("exact", "q4"):
            racers.append(
                Ours(f"kvfold `{recipe}`", self._model, functools.partial(kvfold.Cache, self._model, recipe), rows)
            )
        chosen = self._arguments.setting
        wanted = [setting for setting in settings if not chosen or ",".join(setting[1:3]) in chosen]
        racers += [Theirs(self._worker, self._name, setting, rows, tokens) for setting in wanted]
        for racer in racers:
            racer.prefill(self._ids[:128])
            racer.decode(self._ids[:2])
        gc.collect()  # what loading has left, which would fall on whichever contender came first
        return racers

    def decode(self, rows: int, context: int) -> None:
        """A step's time is the mean of all steps, in which `q4` packs a page."""
        racers, ids = self._contenders(rows, context + STEPS, SETTINGS), self._ids[: context + STEPS]
        sizes, seconds, differences = [racer.prefill(ids[:context])[1] for racer in racers], [], []
        for turn in ids[context:].split(TURN_STEPS):
            logits, times = zip(*(time.sleep(_SETTLING_SECONDS) or racer.decode(turn) for racer in racers), strict=True)
            differences.append(torch.stack([bench.differences_between(logits[0], actual)[:, 0] for actual in logits]))
            seconds.append(times)
        steps, losses = np.sum(seconds, 0) / STEPS, torch.cat(differences, 1).mean(1)
        if min(loss for racer, loss in zip(racers, losses, strict=True) if isinstance(racer, Theirs)) > _MOST_PEER_LOSS:
            raise SystemExit("No setting of llama.cpp gives this model's logits. Check its GGUF file.")
        cells = [[format_size(size), f"{loss:.1e}"] for size, loss in zip(sizes, losses, strict=True)]
        _report(f"{self._size}, {rows} x {context:,} tokens", racers, 1000 * steps, ["Step ms", "Size", "KL"], cells)

    def prefill(self) -> None:
        """The median of the repeats. llama.cpp's quantised caches are several times slower here, and left out."""
        racers = self._contenders(1, PREFILL_TOKENS, PREFILL_SETTINGS)
        seconds = [
            [racer.prefill(self._ids[:PREFILL_TOKENS])[0] for racer in racers] for _ in range(self._arguments.repeats)
        ]
        _report(
            f"{self._size}, {PREFILL_TOKENS:,} tokens",
            racers,
            [*map(statistics.median, zip(*seconds, strict=True))],
            ["Prefill s"],
            [[]] * len(racers),
        )


def _report(
    title: str, racers: list[Ours | Theirs], times: list[float], header: list[str], cells: list[list[str]]
) -> None:
    best = min(seconds for racer, seconds in zip(racers, times, strict=True) if isinstance(racer, Theirs))
    rows = [
        [racer.name, f"{best / seconds:.2f}x", f"{seconds:.1f}", *rest]
        for racer, seconds, rest in zip(racers, times, cells, strict=True)
    ]
    print_table([title, "Of llama.cpp's best speed", *header], rows)
    for racer in racers:
        racer.close()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(SHAPES)} and prefill; all by default")
    parser.add_argument("--model", action="append", help="repeat it; by default both sizes of SmolLM2")
    parser.add_argument("--recipe", action="append", help="repeat it; by default exact and q4")
    parser.add_argument("--setting", action="append", help="of llama.cpp, such as 'q4_0,no flash'; all by default")
    parser.add_argument("--repeats", type=int, default=3, help="of the prefill")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    arguments, worker = parser.parse_args(), Worker()
    note(f"{describe_machine()}\n{worker('describe')}")
    for name in arguments.model or MODELS:
        race = Race(name, worker, arguments)
        for case in arguments.cases or [*SHAPES, "prefill"]:
            note(f"\n{Path(name).name}, {case}\n")
            race.prefill() if case == "prefill" else race.decode(*SHAPES[case])


if __name__ == "__main__":
    main()
