"""Quantised weights and a `q4` cache, beside llama.cpp's fastest setting at as many bits, on as many threads.

make build/llama/.installed
python benchmarks/weights.py --text wikitext2_test.txt
"""

import argparse
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from kernel import seconds as seconds_of
from llama import PEER, PEER_CHUNK, SHAPES, Ours, Theirs, Worker
from torch import Tensor

import kvfold
from kvfold.cache.layer_tokens import LayerTokens
from kvfold.cache.model_runner import observe
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.models.weights.formats import SCHEMES
from kvfold.models.weights.narrow import distinct_weights
from kvfold.models.weights.quantized import QuantizedWeight
from kvfold.tools.evaluation import bench
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PEER_WEIGHTS = {"q8": ["Q8_0"], "q4": ["Q4_0", "Q4_K_M"]}
PEER_CACHES = [*itertools.product(["f16", "q8_0", "q4_0"], ["flash", "no flash"])]
STEPS, TURN_STEPS, TRIAL_STEPS = 128, 8, 3
FILLING_TOKENS = 64
PREFILL_TOKENS, TRIAL_TOKENS = 4096, 512
LOSS_PASSAGES, LOSS_TOKENS = 8, 256
DOCUMENT_TOKENS = 7680
_SETTLING_SECONDS = 0.05  # for the other process's threads to stop spinning

FIRST_TOKEN = """
import sys, time, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel  # which it imports only when asked
began = time.perf_counter()
from kvfold.cli import main
sys.argv[0] = "kvfold"
try:
    main()
finally:
    print(time.perf_counter() - began, file=sys.stderr)
"""


class FilledCache(Ours):
    """A step's time does not depend on what a cache holds, so both sides repeat the KV of a short prefill."""

    def __init__(self, weights: str, model: torch.nn.Module, rows: int) -> None:
        super().__init__(f"kvfold, `{weights}` weights", model, functools.partial(kvfold.Cache, model, "q4"), rows)

    def fill(self, ids: Tensor, tokens: int) -> None:
        cache, layers = self._make(), {}

        def keep(layer: int, new: LayerTokens) -> None:
            sides = (side.repeat(1, 1, 1, tokens // len(ids), 1) for side in (new.keys, new.values))
            layers[layer] = LayerTokens(*(side.expand(self._rows, -1, -1, -1, -1) for side in sides))

        cache.state.fill(layers, observe(self._model, cache.state.kv_cache, ids[None], keep)[1])
        self._cache, self.bytes_read = cache, cache.stats().bytes + weight_bytes(self._model)


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in distinct_weights(model))


class Comparison:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._name, self._worker, self._arguments = arguments.model, Worker(), arguments
        self._title = Path(self._name).name.removesuffix("-Instruct")
        note(f"{describe_machine()}\n{self._worker('describe')}")
        loaded = {weights: load(self._name, weights=weights) for weights in arguments.weights or PEER_WEIGHTS}
        self._models = {weights: model for weights, (model, _) in loaded.items()}
        model, self._tokenizer = next(iter(loaded.values()))
        text = read_text(arguments.text) if arguments.text else sample_text()
        self._passages = functools.partial(bench.passages, model, self._tokenizer, text)
        self._ids = self._passages(1, 8000)[0]

    def _peer(self, weights: str, cache: tuple[str, str], rows: int, tokens: int) -> Theirs:
        return Theirs(self._worker, self._name, (weights, *cache, PEER_CHUNK), rows, tokens)

    def _filled_peer(self, weights: str, cache: tuple[str, str], rows: int, context: int) -> Theirs:
        peer = self._peer(weights, cache, rows, context + STEPS + TRIAL_STEPS)
        peer.fill(self._ids[:FILLING_TOKENS], context)
        peer.decode(self._ids[:1])
        return peer

    def _trial_step(self, weights: str, cache: tuple[str, str], rows: int, context: int) -> float:
        peer = self._filled_peer(weights, cache, rows, context)
        seconds = min(peer.decode(token)[1] for token in self._ids[:TRIAL_STEPS, None])
        peer.close()
        note(f"{peer.name}: {1000 * seconds:.1f} ms")
        return seconds

    def decode(self) -> None:
        """Short trials find llama.cpp's best cache, and then its best weights. The two sides then take turns.

        Between the turns, the faster of two plain reads of 1 GiB measures the memory's bandwidth.
        """
        table, numbers = [], torch.ones(1 << 17, 1 << 11)
        for rows, context in (SHAPES[shape] for shape in self._arguments.shape or SHAPES):
            trial = functools.cache(functools.partial(self._trial_step, rows=rows, context=context))
            cache = min(PEER_CACHES, key=functools.partial(trial, "Q4_0"))
            for weights, model in self._models.items():
                best = min(PEER_WEIGHTS[weights], key=lambda kind: trial(kind, cache))
                ours, theirs = FilledCache(weights, model, rows), self._filled_peer(best, cache, rows, context)
                ours.fill(self._ids[:FILLING_TOKENS], context)
                ours.decode(self._ids[:1])
                turns, reads = [], []
                for turn in self._ids[FILLING_TOKENS:][:STEPS].split(TURN_STEPS):
                    turns.append([time.sleep(_SETTLING_SECONDS) or racer.decode(turn)[1] for racer in (theirs, ours)])
                    reads.append(min(seconds_of(read, 1) for read in (numbers.sum, lambda: numbers @ numbers[0])))
                their_step, our_step = np.sum(turns, 0) / STEPS
                times = f"{1000 * our_step:.1f}", f"{1000 * their_step:.1f}", f"{their_step / our_step:.2f}x"
                share = f"{ours.bytes_read / our_step / (numbers.nbytes / np.median(reads)):.0%}"
                table.append([f"{rows} x {context:,} tokens, `{weights}`", *times, share, _setting_of(theirs)])
                note(str(table[-1]))
                ours.close(), theirs.close()
        header = "kvfold, ms", "llama.cpp, ms", "Speed", "Of memory bandwidth", "llama.cpp's best setting"
        print_table([f"{self._title}, a decode step", *header], table)

    def _prefill_seconds(self, weights: str, attention: str, tokens: int) -> tuple[float, str]:
        peer = self._peer(weights, ("f16", attention), 1, tokens)
        peer.prefill(self._ids[:16])
        seconds = peer.prefill(self._ids[:tokens])[0]
        peer.close()
        note(f"{peer.name}, {tokens} tokens: {seconds:.1f} s")
        return seconds, _setting_of(peer)

    def _chunk_seconds(self, attention: str) -> float:
        """Time a chunk from the middle of the prompt, whose attention costs as much as the mean chunk's."""
        peer = self._peer("Q4_0", ("f16", attention), 1, PREFILL_TOKENS)
        peer.fill(self._ids[:FILLING_TOKENS], (PREFILL_TOKENS - TRIAL_TOKENS) // 2)
        seconds = peer.extend(self._ids[:TRIAL_TOKENS])
        peer.close()
        note(f"{peer.name}, a chunk: {seconds:.1f} s")
        return seconds

    def prefill(self) -> None:
        """llama.cpp's quantised caches are several times slower here, and are left out."""
        attention, table = min(["flash", "no flash"], key=self._chunk_seconds), []
        for weights, model in self._models.items():
            kinds = PEER_WEIGHTS[weights]
            if len(kinds) > 1:
                kinds = sorted(kinds, key=lambda kind: self._prefill_seconds(kind, attention, TRIAL_TOKENS))
            their_seconds, setting = self._prefill_seconds(kinds[0], attention, PREFILL_TOKENS)
            began = time.perf_counter()
            kvfold.Cache(model, "q4").prefill(self._ids[None, :PREFILL_TOKENS])
            seconds = time.perf_counter() - began
            cells = f"{seconds:.1f}", f"{their_seconds:.1f}", f"{their_seconds / seconds:.2f}x", setting
            table.append([f"`{weights}`", *cells])
            note(str(table[-1]))
        header = "kvfold, s", "llama.cpp, s", "Speed", "llama.cpp's best setting"
        print_table([f"{self._title}, a prefill of {PREFILL_TOKENS:,} tokens", *header], table)

    def loss(self) -> None:
        """The caches lose nothing here, so this is the loss of the weights and of the 8-bit activations."""
        passages, lossless = self._passages(8 * LOSS_PASSAGES, LOSS_TOKENS)[::8], load(self._name)[0]

        def logits(model: torch.nn.Module, ids: Tensor) -> Tensor:
            return model(ids[None], cache=kvfold.Cache(model, "exact")).logits[0]

        def row(name: str, size: int, run: object) -> list[str]:
            pairs = zip(expected, map(run, passages), strict=True)
            differences = torch.stack([bench.differences_between(*pair) for pair in pairs])
            kl, agreement = bootstrap(differences[..., 0].tolist()), differences[..., 1].mean()
            note(str(cells := [name, format_size(size), kl.text(".4f"), f"{agreement:.1%}"]))
            return cells

        expected, table = [logits(lossless, ids) for ids in passages], []
        for weights, model in self._models.items():
            table.append(row(f"kvfold `{weights}`", weight_bytes(model), functools.partial(logits, model)))
            if weights == "q4":
                model = load(self._name, weights=self._calibrated())[0]
                table.append(row("kvfold `q4`, calibrated", weight_bytes(model), functools.partial(logits, model)))
            for kind in PEER_WEIGHTS[weights]:
                peer = self._peer(kind, ("f16", "no flash"), 1, LOSS_TOKENS)
                table.append(row(f"llama.cpp {kind}", peer.path.stat().st_size, peer.logits))
                peer.close()
        print_table([f"{self._title}, weights", "Size", "KL (95% interval)", "Same top token"], table)

    def _calibrated(self) -> Path:
        if not (path := PEER / f"{self._title}-q4.safetensors").exists():
            command = "calibrate", self._name, "--weights", "q4", "--output", path
            subprocess.run([sys.executable, "-m", "kvfold", *command], stdout=sys.stderr, check=True)
        return path

    def commands(self) -> None:
        """Each is a process of its own. Its peak is resident memory, and so counts the mapped weights."""
        with tempfile.TemporaryDirectory() as folder:
            document = Path(folder, "document.txt")
            document.write_text(self._tokenizer.decode(self._ids[: DOCUMENT_TOKENS - 64]))
            quantized = "--weights", "q4", "--recipe", "q4", "--file", document, "--store", Path(folder, "store")
            runs = {
                "Lossless, a short prompt": ("--prompt", "What is a KV cache?", "--max-new-tokens", "16"),
                "`q4`, a long document": ("--prompt", "Who is this about?", "--max-new-tokens", "16", *quantized),
                "`q4`, the stored document, to the first token": (
                    "--prompt",
                    "Name one date in it.",
                    "--max-new-tokens",
                    "1",
                    *quantized,
                ),
            }
            table = [[name, *self._run_generate(*options)] for name, options in runs.items()]
        print_table(
            [f"{self._title}, `kvfold generate`", "Prompt tokens", "Peak memory", "Seconds after imports"], table
        )

    def _run_generate(self, *options: object) -> list[str]:
        command = [sys.executable, "-c", FIRST_TOKEN, "generate", self._name, *options, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, messages = process.stdout.read(), process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(messages)
        note(output)
        tokens, seconds = json.loads(output)["prompt_tokens"], float(messages.split()[-1])
        return [f"{tokens:,}", f"{usage.ru_maxrss / 2**20:.2f} GiB", f"{seconds:.1f}"]


def _setting_of(peer: Theirs) -> str:
    return peer.name.removeprefix("llama.cpp, ").replace(" weights", "")


def compare_libraries() -> None:
    """One matrix of the MLP, in kvfold's kernels and in PyTorch's, which are oneDNN's, or on Arm KleidiAI's."""
    weight, aten = torch.randn(8192, 2048), torch.ops.aten
    codes, ones = torch.randint(-8, 8, weight.shape, dtype=torch.int8), torch.ones(8192, dtype=torch.bfloat16)
    nibbles, scales = aten._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1), torch.ones(64, 8192, 2).bfloat16()
    packed = aten._dyn_quant_pack_4bit_weight(codes[:, ::2].byte(), torch.ones(8192, 64), None, 32, 2048, 8192)
    kernels = {f"kvfold `{name}`": QuantizedWeight.quantize(weight, SCHEMES[name].linear).linear for name in SCHEMES}
    kernels |= {
        "`_int_mm`, 8 bits": lambda rows: torch._int_mm(rows.to(torch.int8), codes.T),
        "`_weight_int8pack_mm`": lambda rows: aten._weight_int8pack_mm(rows.bfloat16(), codes, ones),
        "`_weight_int4pack_mm_for_cpu`": lambda rows: aten._weight_int4pack_mm_for_cpu(
            rows.bfloat16(), nibbles, 32, scales
        ),
        "`_dyn_quant_matmul_4bit`": lambda rows: aten._dyn_quant_matmul_4bit(rows, packed, 32, 2048, 8192),
    }

    def milliseconds(run: object, rows: int) -> str:
        call = functools.partial(run, torch.randn(rows, 2048))
        return f"{1000 * min(seconds_of(call, 1) for _ in range(3)):.2f}"

    table = [[name, *(milliseconds(run, rows) for rows in (1, 8, 64))] for name, run in kernels.items()]
    print_table(["8,192 x 2,048 weights, ms", "1 row", "8 rows", "64 rows"], table)


CASES = "decode", "prefill", "loss", "commands"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"libraries, or any of {', '.join(CASES)}; all of those by default")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", action="append", choices=PEER_WEIGHTS, help="repeat it; both by default")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="of a decode step; all by default")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    if (arguments := parser.parse_args()).cases == ["libraries"]:
        compare_libraries()
        return
    comparison = Comparison(arguments)
    for case in arguments.cases or CASES:
        getattr(comparison, case)()


if __name__ == "__main__":
    main()
