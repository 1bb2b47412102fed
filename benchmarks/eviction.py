"""Eviction beside kvpress, which runs in its own environment and takes turns with kvfold.

python benchmarks/eviction.py quality --kvpress build/kvpress/bin/python --text wikitext2_test.txt
"""

import argparse
import json
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from kvfold import Cache, Recipe
from kvfold.cli.bench import print_results
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import compare, contenders_for, differences_between, passages
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

CONTEXT = 4096
TURN = 16
COUNTERPARTS = {
    "StreamingLLM": "streaming(keep=0.25)",
    "SnapKV": "snapkv(keep=0.25)",
    "Ada-SnapKV": "snapkv(keep=0.25)+adakv",
    "PyramidKV": "snapkv(keep=0.25)+pyramid",
    "KeyDiff": "keydiff(keep=0.25)",
    "ExpectedAttention": "expected(keep=0.25)",
    "KVzip": "kvzip(keep=0.25)",
}
QUALITY_PRESSES = ["SnapKV", "Ada-SnapKV", "Ada-ExpectedAttention", "KVzip"]
# Each `keep` is about the most that fits in the share of the 16-bit bytes, with everything counted.
QUALITY_RECIPES = {
    0.25: ["snapkv(keep=0.74)+adakv+q4", "kvzip(keep=0.77)+q4"],
    0.125: ["snapkv(keep=0.32)+adakv+q4", "kvzip(keep=0.36)+q4"],
}


class Benchmarks:
    def __init__(self, arguments):
        self.arguments = arguments
        self.model, self.tokenizer = load(arguments.model, "float32")
        if not arguments.load_model:  # as kvpress has it
            self.model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        self.text = read_text(arguments.text) if arguments.text else sample_text()
        self.shared = SharedPrefill(self.model, self.tokenizer)
        self.worker = None

    def kvpress(self, command, **arguments):
        if self.worker is None:
            program = [self.arguments.kvpress, Path(__file__).parent / "kvpress_peer/worker.py", self.arguments.model]
            self.worker = subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(json.dumps([command, arguments]), file=self.worker.stdin, flush=True)
        return json.loads(self.worker.stdout.readline())

    def steps(self, cache, ids):
        began = time.perf_counter()
        logits = [self.model(token, cache=cache).logits[0] for token in ids.split(1, dim=1)]
        return torch.cat(logits), time.perf_counter() - began

    def side_by_side(self, recipes, presses, keeps, samples, steps):
        """By name: the bytes after the prompt, the mean step in milliseconds, and the KL divergence."""
        sizes, milliseconds, divergences = {}, defaultdict(float), defaultdict(list)
        for ids in passages(self.model, self.tokenizer, self.text, samples, CONTEXT + steps).split(1):
            sizes = self.kvpress("prefill", ids=ids[0, :CONTEXT].tolist(), keeps=keeps, presses=presses)
            recording = self.shared.record(ids[:, :CONTEXT])
            caches = {name: self.shared.fill(Recipe.parse(name), recording) for name in ["exact", *recipes]}
            sizes |= {name: cache.stats().bytes for name, cache in caches.items()}
            for position in range(CONTEXT, CONTEXT + steps, TURN):
                turn = ids[:, position : position + TURN]
                results = self.kvpress("decode", ids=turn[0].tolist(), position=position)
                ours = {name: self.steps(cache, turn) for name, cache in caches.items()}
                for name, (logits, seconds) in ours.items():
                    results[name] = {
                        "seconds": seconds,
                        "kl": differences_between(ours["exact"][0], logits)[:, 0].tolist(),
                    }
                for name, result in results.items():
                    milliseconds[name] += 1000 * result["seconds"] / steps / samples
                    divergences[name].append(result["kl"])
        return sizes, milliseconds, {name: bootstrap(blocks) for name, blocks in divergences.items()}

    def speed(self):
        sizes, times, kl = self.side_by_side(COUNTERPARTS.values(), list(COUNTERPARTS), [0.25], samples=1, steps=128)
        pairs = [("exact", "full"), *((recipe, f"{press} 0.25") for press, recipe in COUNTERPARTS.items())]
        print_table(
            ["Recipe", "Share of exact's bytes", "kvpress's", "Step ms", "kvpress's", "Speed-up", "KL", "kvpress's"],
            (
                [
                    f"`{ours}`",
                    f"{sizes[ours] / sizes['exact']:.3f}",
                    f"{sizes[theirs] / sizes['full']:.3f}",
                    *(f"{times[name]:.1f}" for name in (ours, theirs)),
                    f"{times[theirs] / times[ours]:.2f}x",
                    *(f"{kl[name].mean:.3f}" for name in (ours, theirs)),
                ]
                for ours, theirs in pairs
            ),
        )

    def quality(self):
        recipes = [recipe for fitting in QUALITY_RECIPES.values() for recipe in fitting]
        sizes, _, kl = self.side_by_side(
            recipes, QUALITY_PRESSES, list(QUALITY_RECIPES), self.arguments.samples, steps=64
        )
        rows = []
        for share, fitting in QUALITY_RECIPES.items():
            rows += [
                [f"kvpress {press}", f"{share:.3f}", kl[f"{press} {share}"].text(".3f")] for press in QUALITY_PRESSES
            ]
            rows += [[f"`{name}`", f"{2 * sizes[name] / sizes['full']:.3f}", kl[name].text(".3f")] for name in fitting]
        print_table([Path(self.arguments.model).name, "Share of the 16-bit bytes", f"KL (n = {kl['exact'].n})"], rows)

    def scoring(self):
        recipes = ["exact", "snapkv(keep=0.25)", "keydiff(keep=0.25)", "h2o(keep=0.25)"]
        contenders = contenders_for(self.model, map(Recipe.parse, recipes))
        del contenders["DynamicCache"]
        ids = passages(self.model, self.tokenizer, self.text, 1, CONTEXT + 8)
        print_results(compare(self.model, contenders, ids, steps=8, repeats=1, prefill_repeats=3))

    def reply(self):
        """The baseline starts from 512 tokens again in every turn."""
        ids = self.shared.encode(self.text[:100_000])[:, : 512 + 10_000]
        evicting, plain = Cache(self.model, "h2o(budget=512)+q4"), Cache(self.model, "q4")
        for cache in (evicting, plain):
            cache.prefill(ids[:, :512])
        rows = []
        for part in ids[:, 512:].split(2000, dim=1):
            ours, baseline = 0.0, []
            for turn in part.split(64, dim=1):
                ours += self.steps(evicting, turn)[1] / part.shape[1]
                baseline.append(self.steps(plain.fork(), turn[:, :8])[1] / 8)
            stats, baseline_mean = evicting.stats(), sum(baseline) / len(baseline)
            times = f"{1000 * ours:.1f}", f"{1000 * baseline_mean:.1f}", f"{ours / baseline_mean:.2f}"
            rows.append([f"{stats.tokens_seen - 512:,}", format_size(stats.peak_bytes), *times])
        print_table(["Reply tokens", "Peak bytes so far", "Step ms", "`q4` at 512 tokens", "Ratio"], rows)

    def stream(self):
        """Beside a fresh cache that prefills only the 1,024 tokens before each part, so hard text shows as such."""
        ids, rows = self.shared.encode(self.text[:200_000])[:, : 30_000 + 1], []
        recipes = ["streaming(budget=1024)", "streaming(budget=1024, shift=false)"]
        self.model.config.max_position_embeddings = 32768  # lets the unshifted one run on; it changes no arithmetic
        caches = [Cache(self.model, recipe) for recipe in recipes]
        for start in range(0, 30_000, 5000):
            fresh = Cache(self.model, recipes[0])
            if start:
                fresh.prefill(ids[:, start - 1024 : start])
            inputs, targets = (ids[:, start + shift : start + shift + 5000].split(250, dim=1) for shift in (0, 1))
            row = [f"{start:,} to {start + 5000:,}"]
            for cache in (caches[0], fresh, caches[1]):
                losses = [
                    torch.nn.functional.cross_entropy(self.model(chunk, cache=cache).logits[0], target[0])
                    for chunk, target in zip(inputs, targets, strict=True)
                ]
                row.append(f"{torch.stack(losses).mean().exp():.1f}")
            rows.append(row)
        print_table(["Tokens", f"`{recipes[0]}`", "The same, restarted", "With `shift=false`"], rows)


if __name__ == "__main__":
    cases = ["speed", "quality", "scoring", "reply", "stream"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--kvpress", default="build/kvpress/bin/python", help="the Python of kvpress's environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--load-model", action="store_true", help="give kvfold its 16-bit weights")
    parser.add_argument("--samples", type=int, default=2, help="passages for the quality table")
    benchmarks = Benchmarks(parser.parse_args())
    note(describe_machine())
    for case in benchmarks.arguments.cases or cases:
        note(f"\n{case}: {benchmarks.arguments.model}\n")
        with torch.no_grad():
            getattr(benchmarks, case)()
