"""Every published method that is a recipe, beside kvpress and llama.cpp's cache types, on the 135M model."""

import itertools
import json
import subprocess

from benchmarks.llama_peer.client import Context, Setting, Worker
from benchmarks.record import ROOT, SMALL, Inputs, Json, Record
from benchmarks.study import CONTEXT, STEPS, Study, recipe_table
from benchmarks.tables import kl_text, mean_kl, table
from kvfold.tools.evaluation.bench import differences_between

SCORERS = "streaming", "h2o", "scissorhands", "snapkv", "keydiff", "expected", "kvzip"
GROUPS = {
    "formats": (
        *("q8", "q4", "q2", "mixed", "kivi", "kvquant", "gear", "zipcache", "turboquant", "palu(bits=4)"),
        *("minicache(bits=4)", "rotate+q4", "smooth+q4", "mla(rank=128)+q8"),
    ),
    "eviction": (
        *(f"{scorer}(keep=0.25)+f16" for scorer in SCORERS),
        *("snapkv(keep=0.25)+adakv+f16", "snapkv(keep=0.25)+pyramid+f16", "kvzap(keep=0.25)+adakv+f16"),
        *("kvzip(keep=0.28)+q4", "kvzip(keep=0.125)+q4", "compact(keep=0.28)+q4", "compact(keep=0.125)+q4"),
        *("recall(bits=2)", "recall", "quest+f16", "offload(near=true)+f16"),
    ),
    "attention": ("star+f16", "minference+f16", "longformer+f16", "h2o(budget=128)+f16", "h2o(budget=128)+less+f16"),
    "experimental": (
        *("linear+f16", *(f"linear(kind={kind}, layers=all)+f16" for kind in ("plain", "retention", "log"))),
        *("dejavu+f16", "depth+f16"),
    ),
}
PRESSES, PRESS_KEEPS = ["Ada-SnapKV", "KVzip"], [0.25, 0.1]


def kvpress(study: Study) -> dict[str, Json]:
    """It is credited with the share that it is asked to keep, though its presses with uneven heads free nothing."""
    calls = [
        ["prefill", {"ids": study.document[0].tolist(), "keeps": PRESS_KEEPS, "presses": PRESSES}],
        ["decode", {"ids": study.following[0].tolist(), "position": CONTEXT}],
    ]
    program = [ROOT / "build/kvpress/bin/python", ROOT / "benchmarks/kvpress_peer/worker.py", study.name]
    output = subprocess.check_output(program, input="\n".join(map(json.dumps, calls)), text=True)
    decoded = json.loads(output.splitlines()[-1])
    return {
        f"kvpress: {press}, keeping {keep}": {"ratio": 1 / keep, "kl": decoded[f"{press} {keep}"]["kl"]}
        for press, keep in itertools.product(PRESSES, PRESS_KEEPS)
    }


def llama_cpp(study: Study) -> dict[str, Json]:
    """Each of its cache types is held to its own 16-bit cache."""
    worker, sizes, logits = Worker(), {}, {}
    for cache in ("f16", "q8_0", "q4_0"):
        with Context(worker, study.name, Setting("F16", cache), 1, CONTEXT + STEPS) as peer:
            sizes[cache], logits[cache] = peer.prefill(study.document[0])[1], peer.decode(study.following[0])[0]
    return {
        f"llama.cpp: {cache}": {
            "ratio": sizes["f16"] / sizes[cache],
            "kl": differences_between(logits["f16"], logits[cache])[:, 0].tolist(),
        }
        for cache in ("q8_0", "q4_0")
    }


def measure(record: Record, inputs: Inputs) -> None:
    study = Study(SMALL, inputs)
    for name, recipes in GROUPS.items():
        record.keep(name, study.compare, recipes)
    record.keep("kvpress", kvpress, study)
    record.keep("llama.cpp", llama_cpp, study)


def tables(measured: Json) -> dict[str, str]:
    peers = [
        [name, f"{result['ratio']:.1f}x", kl_text(mean_kl(result["kl"]))]
        for name, result in (measured["kvpress"] | measured["llama.cpp"]).items()
    ]
    own = {f"methods-{name}": recipe_table(measured[name]) for name in GROUPS}
    return own | {"methods-peers": table(["Peer", "Below 16 bits", "KL (95% interval)"], peers)}
