"""`tune` beside an exhaustive grid and the published methods, and `auto` through a long conversation.

python benchmarks/choosing.py --text wikitext2_test.txt
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

import kvfold
from kvfold import Recipe
from kvfold.cli.output import note, print_table
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.eviction import KVzip
from kvfold.models.loading import load
from kvfold.tools.evaluation import bench
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.tools.tuning import candidates
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, STEPS, SHARES = 4096, 128, (4, 8, 12)
TUNING_PASSAGES, JUDGING_PASSAGES = 7, 2
AT_ONCE = 12
PUBLISHED = (
    "snapkv({})",
    "snapkv({})+adakv",
    "snapkv({})+pyramid",
    "kvzip({})",
    "h2o({})",
    "streaming({})",
    "keydiff({})",
)


def budget_bytes(share: int) -> int:
    return kvfold.plan(MODEL, CONTEXT).bytes_16bit // share


def search(arguments: argparse.Namespace) -> None:
    """The command itself, timed from outside."""
    for share, disk in itertools.product(SHARES, ("--no-disk", "--disk")):
        if not (path := arguments.keep / f"tune{share}{disk}.json").exists():
            command = [sys.executable, "-m", "kvfold", "tune", MODEL, "--context", CONTEXT, "--text", arguments.text]
            command += ["--max-bytes", budget_bytes(share), disk, "--json"]
            began = time.perf_counter()
            report = json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
            path.write_text(json.dumps(report | {"wall_s": time.perf_counter() - began}))


def grid_of(model: torch.nn.Module, share: int) -> dict[str, list[str]]:
    """Every scorer in every format, at the largest budget that fits. Published methods get the bytes that their tokens
    would take in 16 bits, with nothing counted beside them.
    """
    fitter = candidates.Fitter(model, CONTEXT, STEPS, budget_bytes(share), None, None)
    evicting = [
        candidate
        for scorer in candidates.SCORERS
        for candidate in (*fitter.evicting(scorer, candidates.FORMATS[0]), *fitter.variants(scorer))
    ]
    groups = {
        "--no-disk": [*itertools.chain(*fitter.keeping_all(disk=False)), *evicting],
        "--disk": [
            candidate for candidate in itertools.chain(*fitter.keeping_all(disk=True)) if candidate.recipe.placement
        ],
        "published": fitter.fixed(["kivi", "kivi(bits=4)", "gear", "zipcache"]),
    }
    names = {key: [str(candidate.recipe) for candidate in group] for key, group in groups.items()}
    names["published"] += [str(Recipe.parse(text.format(f"budget={CONTEXT // share}"))) for text in PUBLISHED]
    return names


@torch.inference_mode()
def judge(shared: SharedPrefill, ids: torch.Tensor, names: list[str]) -> dict[str, float]:
    """Several caches take each token in one forward pass. kvzip's scores are from one replay of an exact cache."""
    recording, losses = shared.record(ids[None, :-STEPS]), {}
    shared.fill(Recipe(KVzip(budget=100)), recording, reuses_replay=True)
    for first in range(0, len(names), AT_ONCE):
        recipes = [Recipe(), *map(Recipe.parse, names[first : first + AT_ONCE])]
        kv_managers = [KVCacheManager(shared.model, recipe, 0, None) for recipe in recipes]
        kv_caches = [shared.fill(recipe, recording, reuses_replay=True).state.kv_cache for recipe in recipes]
        total = 0
        for token in ids[-STEPS:].tolist():
            batches = [manager.begin(cached, [token]) for manager, cached in zip(kv_managers, kv_caches, strict=True)]
            logits = kv_managers[0].runner.forward(batches, list(range(len(batches))))
            kv_caches = [batch.commit() for batch in batches]
            total += bench.differences_between(logits[:1], logits[1:])[:, 0] / STEPS
        losses |= zip(names[first:], total.tolist(), strict=False)
    return losses


def grid(arguments: argparse.Namespace) -> None:
    """On passages that come after all those that the searches could see."""
    shared = SharedPrefill(*load(MODEL, "float32"))
    ids = bench.passages(shared.model, shared.tokenizer, arguments.corpus, TUNING_PASSAGES + JUDGING_PASSAGES, CONTEXT)
    groups = {share: grid_of(shared.model, share) for share in SHARES}
    searches = {
        (share, disk): json.loads(path.read_text())
        for share, disk in itertools.product(SHARES, ("--no-disk", "--disk"))
        if (path := arguments.keep / f"tune{share}{disk}.json").exists()
    }
    names = [name for by_kind in groups.values() for group in by_kind.values() for name in group]
    names = list(dict.fromkeys(names + [report["recipe"] for report in searches.values()]))
    passages = []
    for number, passage in enumerate(ids[TUNING_PASSAGES:]):
        path = arguments.keep / f"grid{number}.json"
        passages.append(known := json.loads(path.read_text()) if path.exists() else {})
        if missing := [name for name in names if name not in known]:
            known |= judge(shared, passage, missing)
            path.write_text(json.dumps(known))
    kl = {name: sum(losses[name] for losses in passages) / len(passages) for name in names}
    rows = []
    for (share, disk), report in searches.items():
        rivals = groups[share]["--no-disk"] + groups[share]["--disk"] * (disk == "--disk")
        best, single = (min(pool, key=kl.__getitem__) for pool in (rivals, groups[share]["published"]))
        cells = (cell for name in (report["recipe"], best, single) for cell in (f"`{name}`", f"{kl[name]:.4f}"))
        speed = f"{report['confirmation']['speed']:.2f}x"
        rows.append([f"1/{share} {disk}", f"{report['wall_s']:.0f}", speed, str(len(rivals)), *cells])
    print_table(["Bytes", "Seconds", "Speed", "Grid", "`tune`", "KL", "The grid's best", "KL", "Published", "KL"], rows)


@torch.no_grad()
def auto(arguments: argparse.Namespace) -> None:
    """Turns of 200 tokens that are prefilled, and 50 that are decoded. KL is of the decoded ones."""
    model, tokenizer = load(MODEL, "float32")
    recipes, rows = ("exact", "auto", "auto(disk=false)"), {}
    for ids in bench.passages(model, tokenizer, arguments.corpus, 2, 8000).split(1):
        caches = [kvfold.Cache(model, recipe, None if recipe == "exact" else "24MiB") for recipe in recipes]
        for turn, end in zip(ids.split(250, dim=1), range(250, 8001, 250), strict=True):
            passes = turn.split([200, *[1] * 50], dim=1)
            logits = [torch.cat([bench.timed_pass(model, chunk, cache)[0] for chunk in passes][1:]) for cache in caches]
            for cache, actual in zip(caches[1:], logits[1:], strict=True):
                stats, loss = cache.stats(), float(bench.differences_between(logits[0], actual)[:, 0].mean())
                rows.setdefault((str(cache.recipe), stats.recipe, end > 7000), []).append((end, stats.peak_bytes, loss))
    table = []
    for (recipe, level, _), seen in sorted(rows.items(), key=lambda row: row[0][0]):
        ends, peaks, losses = zip(*seen, strict=True)
        span, loss = f"{min(ends):,} to {max(ends):,}", f"{sum(losses) / len(losses):.4f}"
        table.append([f"`{recipe}`", span, f"`{level}`", format_size(max(peaks)), loss])
    print_table(["Recipe", "Turns that end at", "Stage", "Peak so far", "KL"], table)


def main() -> None:
    cases = {case.__name__: case for case in (search, grid, auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--keep", type=Path, default=Path("build/choosing"), help="what is there is not made again")
    arguments = parser.parse_args()
    arguments.corpus = read_text(arguments.text)
    arguments.keep.mkdir(parents=True, exist_ok=True)
    note(describe_machine())
    for name in arguments.cases or cases:
        note(f"\n{name}\n")
        cases[name](arguments)


if __name__ == "__main__":
    main()
