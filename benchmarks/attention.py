"""The methods that change attention: their speed beside dense attention, and each fitted one beside its plain rival.

python benchmarks/attention.py --text wikitext2_test.txt
"""

import argparse
import contextlib
import copy
import hashlib
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache, LlamaConfig, LlamaForCausalLM

import kvfold
from kvfold import Cache, Calibration, Recipe
from kvfold.cli.bench import print_results
from kvfold.cli.output import note, print_table
from kvfold.methods.attention import depth
from kvfold.models.loading import load
from kvfold.tools.evaluation import bench
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE = "star", "star(block=512)", "star(block=1024, anchor=128)", "minference", "minference(budget=512)", "longformer"
LESS = "h2o(budget=128)+less"
FITTED = "h2o(budget=128)", LESS, "linear", "linear(layers=all)", "dejavu", "depth"
KINDS = "plain", "retention", "log"
CONTEXT, STEPS = 7680, 128
PASSAGES, LENGTH = 4, 2048


def calibration_of(recipes: list[str], arguments: argparse.Namespace) -> Calibration | None:
    """Calibrate on the second half of the text, since all measurements use the first."""
    files = []
    for key, recipe in {key: parsed for parsed in map(Recipe.parse, recipes) for key in parsed.calibrated_as}.items():
        files.append(path := arguments.keep / f"{hashlib.sha256(key.encode()).hexdigest()[:12]}.safetensors")
        if not path.exists():
            (model, tokenizer), began = load(MODEL, "float32"), time.perf_counter()
            kvfold.calibrate(model, recipe, arguments.corpus[len(arguments.corpus) // 2 :], tokenizer=tokenizer).save(
                path
            )
            note(f"Calibrating {key}: {time.perf_counter() - began:.0f} s")
    loaded = list(map(Calibration.load, files))
    arrays = {name: array for fitted in loaded for name, array in fitted.arrays.items()}
    return Calibration(loaded[0].about | {"parts": [fitted.parts[0] for fitted in loaded]}, arrays) if loaded else None


def _beside_dense(recipes: list[str], arguments: argparse.Namespace, prefills: int) -> None:
    calibration, (model, tokenizer) = calibration_of(recipes, arguments), load(MODEL, "float32")
    contenders = bench.contenders_for(model, map(Recipe.parse, ["exact", *recipes]), None, calibration)
    ids = bench.passages(model, tokenizer, arguments.corpus, 1, CONTEXT + STEPS)
    print_results(bench.compare(model, contenders, ids, steps=STEPS, repeats=1, prefill_repeats=prefills))


def prefill(arguments: argparse.Namespace) -> None:
    _beside_dense(arguments.recipe or list(SPARSE), arguments, 3)


def speed(arguments: argparse.Namespace) -> None:
    _beside_dense(arguments.recipe or list(FITTED), arguments, 1)


def random_model(layers: int) -> LlamaForCausalLM:
    """Return a random model with SmolLM2-135M's attention."""
    torch.manual_seed(0)
    heads = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=1000, intermediate_size=576, max_position_embeddings=1 << 16, **heads)
    return LlamaForCausalLM(config).eval()


@contextlib.contextmanager
def timing_attention(model: torch.nn.Module) -> Iterator[list[float]]:
    """Time each call of the attention function. For kvfold that includes finding the pattern and storing the tokens."""
    name, seconds = model.config._attn_implementation, []
    attention = AttentionInterface()[name]

    def timed(*arguments: object, **options: object) -> object:
        began, output = time.perf_counter(), attention(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return output

    AttentionInterface.register(name, timed)
    yield seconds
    AttentionInterface.register(name, attention)


@torch.no_grad()
def long(arguments: argparse.Namespace) -> None:
    model, ids = random_model(1), torch.randint(1000, (1, 32768))
    # A hook turns off the native decoder, which would bypass the attention function that is timed.
    model.model.norm.register_forward_hook(lambda *_: None)
    recipes = ["exact", "star", "star(block=2048)", "minference", "minference(budget=4096)", "longformer(window=2048)"]
    contenders = bench.contenders_for(
        model, map(Recipe.parse, recipes), None, kvfold.calibrate(model, "minference", ids)
    )
    with timing_attention(model) as seconds:
        for make in [*contenders.values()] * 3:
            bench.timed_pass(model, ids, make())
    medians = [statistics.median(seconds[first :: len(contenders)]) for first in range(len(contenders))]
    cells = ([f"{median:.2f}", f"{medians[0] / median:.1f}x", f"{medians[1] / median:.1f}x"] for median in medians)
    rows = [[f"`{name}`", *row] for name, row in zip(contenders, cells, strict=True)]
    print_table(["Cache", "Attention s", "Speed-up", "Over `exact`"], rows)


@torch.no_grad()
def level(arguments: argparse.Namespace) -> None:
    """Forks from all lengths take turns, so that drift hits them alike."""
    model, ids, lengths = random_model(2), torch.randint(1000, (1, 50_000)), (1000, 5000, 20_000, 50_000)
    recipes, forks = [f"linear(kind={kind}, layers=all)" for kind in KINDS], {}
    calibration = kvfold.calibrate(model, recipes, ids, samples=2, context=512)
    for recipe in ["exact", *recipes]:
        cache = Cache(model, recipe, calibration=calibration)
        for length in lengths:
            cache.prefill(ids[:, cache.get_seq_length() : length])
            forks[recipe, length] = cache.fork()
    seconds = dict.fromkeys(forks, 0.0)
    for turn in ids[:, :520].split(13, dim=1):
        for key, cache in forks.items():
            seconds[key] += sum(bench.timed_pass(model, token, cache)[1] for token in turn.split(1, dim=1)) / 520
    cells = {
        key: f"{format_size(fork.stats().peak_bytes)}, {1000 * seconds[key]:.2f} ms" for key, fork in forks.items()
    }
    rows = [[f"`{recipe}`", *(cells[recipe, length] for length in lengths)] for recipe in ["exact", *recipes]]
    print_table(["Cache", *(f"{length:,} tokens" for length in lengths)], rows)


class Duel:
    """KL from the dense model, over the second half of each passage."""

    def __init__(self, recipes: list[str], arguments: argparse.Namespace, length: int = LENGTH) -> None:
        self.calibration, (self._model, tokenizer) = calibration_of(recipes, arguments), load(MODEL, "float32")
        self._ids, self._rows = bench.passages(self._model, tokenizer, arguments.corpus, PASSAGES, length), []
        self._expected = self._logits(DynamicCache(), length)

    @torch.no_grad()
    def _logits(self, cache: object, pieces: int | list[int]) -> Tensor:
        """Return the logits of every fourth token of the second half."""
        base, half = self._model.base_model, self._ids.shape[1] // 2
        hidden = [
            base(chunk, cache=cache, use_cache=True).last_hidden_state for chunk in self._ids.split(pieces, dim=1)
        ]
        return self._model.lm_head(torch.cat(hidden, dim=1)[:, half::4]).flatten(0, 1)

    def loss(self, recipe: str, pieces: int | list[int] = LENGTH, calibration: Calibration | None = None) -> Tensor:
        self.cache = Cache(self._model, recipe, calibration=calibration or self.calibration)
        return bench.differences_between(self._expected, self._logits(self.cache, pieces))[:, 0]

    def add(self, recipe: str, ours: Tensor, rival: str, theirs: Tensor) -> None:
        gain = bootstrap((theirs - ours).view(-1, 16).tolist())
        self._rows.append(
            [f"`{recipe}`", f"{ours.mean():.3f}", rival, f"{theirs.mean():.3f}", f"{gain.low:.3f} to {gain.high:.3f}"]
        )

    def print(self) -> None:
        print_table(["Recipe", "KL", "Rival", "KL", "Gain"], self._rows)


def tokens_for(features: int, slots: int = 1) -> int:
    """Return how many 16-bit tokens would fit in the bytes of a state."""
    return math.ceil(slots * features * 65 * 4 / 256)


def linear(arguments: argparse.Namespace) -> None:
    duel = Duel([f"linear(kind={kind})" for kind in KINDS], arguments)
    for kind in KINDS:
        recipe, slots = f"linear(kind={kind}, layers=all)", LENGTH.bit_length() if kind == "log" else 1
        rival = f"longformer(window={64 + tokens_for(16, slots)})"
        duel.add(recipe, duel.loss(recipe), f"`{rival}`", duel.loss(rival))
    for recipe in ("linear", "linear(layers=15)"):
        ours, converted = duel.loss(recipe), duel.cache.state.kv_config.grouping.bindings[0].layers
        with mock.patch.object(kvfold.attention.Longformer, "acts_on", side_effect=converted.__contains__):
            theirs = duel.loss(f"longformer(window={64 + tokens_for(16)})")
        duel.add(recipe, ours, f"That window in the same {len(converted)} layers", theirs)
    duel.print()


def less(arguments: argparse.Namespace) -> None:
    scorers = "h2o", "keydiff"
    duel = Duel([f"{scorer}(budget=128)+less" for scorer in scorers], arguments)
    for scorer in scorers:
        recipe, rival = f"{scorer}(budget=128)+less", f"{scorer}(budget={128 + tokens_for(8)})"
        duel.add(recipe, duel.loss(recipe, 64), f"`{rival}`", duel.loss(rival, 64))
    duel.print()


def dejavu(arguments: argparse.Namespace) -> None:
    duel, pieces = Duel(["dejavu"], arguments, 256), [128, *[1] * 128]
    arrays = copy.deepcopy(duel.calibration.arrays)
    for name in [name for name in arrays if name.endswith("_rates")]:
        arrays[name.replace("_rates", "_bias")] = arrays[name]
        arrays[name.replace("_rates", "_outer")][:] = 0
    static = Calibration(duel.calibration.about, arrays)
    for recipe in ("dejavu", "dejavu(heads=0.5, neurons=0.5)"):
        duel.add(
            recipe, duel.loss(recipe, pieces), "The units that matter most often", duel.loss(recipe, pieces, static)
        )
    duel.print()


def routing(arguments: argparse.Namespace) -> None:
    duel, margins, random = Duel(["depth"], arguments), depth.margins, torch.Generator().manual_seed(0)

    def shuffled(router: Tensor, hidden: Tensor) -> Tensor:
        return margins(router, hidden)[:, torch.randperm(hidden.shape[1], generator=random)]

    def drawn(router: Tensor, hidden: Tensor) -> Tensor:
        return torch.rand(hidden.shape[:2], generator=random) - share

    ours, layers = duel.loss("depth"), len(duel.cache.state.kv_config.grouping.bindings[0].layers)
    share = (1 - duel.cache.stats().tokens_stored / LENGTH) * len(duel.cache.state.spec.layers) / layers
    for rival, choose in ((f"Random, at its rate of {share:.0%}", drawn), ("Random, at each layer's rate", shuffled)):
        with mock.patch.object(depth, "margins", choose):
            duel.add("depth", ours, rival, duel.loss("depth"))
    duel.print()


def main() -> None:
    cases = {case.__name__: case for case in (prefill, long, level, linear, less, dejavu, routing, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--recipe", action="append", help="for prefill and speed; repeat it")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    parser.add_argument("--keep", type=Path, default=Path("build/attention"), help="what is there is not made again")
    arguments = parser.parse_args()
    arguments.corpus = read_text(arguments.text) if arguments.text else sample_text()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    note(describe_machine())
    for name in arguments.cases or cases:
        note(f"\n{name}\n")
        cases[name](arguments)


if __name__ == "__main__":
    main()
