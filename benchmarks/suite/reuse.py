"""A new question on a stored document, beside its prefill and `torch.load`, and a reply with the recipe `lossless`."""

import statistics
import tempfile
from pathlib import Path

import torch
import transformers

import kvfold
from benchmarks.record import LARGE, Inputs, Json, Record, timed
from benchmarks.study import CONTEXT, STEPS, Study
from benchmarks.tables import table
from kvfold.tools.evaluation.bench import timed_pass
from kvfold.utils.sizes import format_size

RECIPES = "f16", "q4", "kvtc"
QUESTION = "\n\nExplain at length, in your own words, what this text is about."
REPEATS = 3


def _prompt(study: Study) -> torch.Tensor:
    return torch.cat([study.document, torch.tensor([study.tokenizer.encode(QUESTION) + list(study.closing)])], dim=1)


def from_store(study: Study, recipe: str) -> Json:
    calibration, prompt = study.calibration([recipe]), _prompt(study)

    def first_token() -> None:
        with kvfold.Store(disk=folder) as store:
            cache = store.open(study.model, recipe, prompt, calibration=calibration)
            assert cache.get_seq_length() == CONTEXT
            timed_pass(study.model, prompt[:, CONTEXT:], cache)

    cache = kvfold.Cache(study.model, recipe, calibration=calibration)
    prefill_s = timed(lambda: cache.prefill(study.document))[1]
    with tempfile.TemporaryDirectory() as folder:
        with kvfold.Store(disk=folder) as store:
            store.put(cache, study.document)
            store.flush()
            size = store.stats().bytes_by_tier["disk"]
        result = {"bytes": size, "prefill_s": prefill_s, "hit_s": [timed(first_token)[1] for _ in range(REPEATS)]}
        return result | (replies(study, folder) if recipe == "f16" else {})


def replies(study: Study, folder: str) -> Json:
    """Both recipes continue from the stored document, with their default drafts."""
    results = {}
    for recipe in "f16", "lossless":
        with (
            kvfold.Store(disk=folder) as store,
            kvfold.Engine(study.model, recipe, tokenizer=study.tokenizer, store=store) as engine,
        ):
            held, core = [], engine.loop.core
            core.on_batch = lambda _, core=core, held=held: held.append(core.stats.running_bytes)
            (reply,) = engine.generate(_prompt(study).tolist(), max_tokens=STEPS + 1)
        decode_s = reply.total_s - reply.first_token_s
        results[recipe] = {"decode_s": decode_s, "bytes": held[-1], "token_ids": reply.token_ids}
    return {"replies": results}


def from_torch_file(study: Study) -> Json:
    """The tensors of a `DynamicCache` in 16 bits. A step's time does not depend on them, so they are random."""
    config, prompt = study.model.config, _prompt(study)
    shape = 1, config.num_key_value_heads, CONTEXT, config.hidden_size // config.num_attention_heads

    def first_token() -> None:
        layers = [(keys.float(), values.float()) for keys, values in torch.load(path, weights_only=True, mmap=True)]
        timed_pass(study.model, prompt[:, CONTEXT:], transformers.DynamicCache(layers))

    with tempfile.TemporaryDirectory() as folder:
        path, side = Path(folder, "cache.pt"), torch.randn(shape)
        torch.save([(side.half(), side.half()) for _ in range(config.num_hidden_layers)], path)
        return {"bytes": path.stat().st_size, "hit_s": [timed(first_token)[1] for _ in range(REPEATS)]}


def measure(record: Record, inputs: Inputs) -> None:
    study = Study(LARGE, inputs, "q8")
    for recipe in RECIPES:
        record.keep(recipe, from_store, study, recipe)
    record.keep("torch.load", from_torch_file, study)


def tables(measured: Json) -> dict[str, str]:
    prefill_s = statistics.median(measured[recipe]["prefill_s"] for recipe in RECIPES)
    rows = [["A prefill", "", f"{prefill_s:.1f} s", "1x"]]
    for name, result in measured.items():
        seconds = statistics.median(result["hit_s"])
        label = f"The store, `{name}`" if name in RECIPES else f"`{name}` of a 16-bit `DynamicCache`"
        rows.append([label, format_size(result["bytes"]), f"{seconds:.2f} s", f"{prefill_s / seconds:.1f}x"])
    replied = measured["f16"]["replies"]
    lossless = [
        [
            f"`{recipe}`",
            format_size(reply["bytes"]),
            f"{(len(reply['token_ids']) - 1) / reply['decode_s']:.1f}",
            "yes" if reply["token_ids"] == replied["f16"]["token_ids"] else "no",
        ]
        for recipe, reply in replied.items()
    ]
    return {
        "store": table(["From", "On disk", "First token", "Sooner"], rows),
        "lossless": table(["Recipe", "Cache in memory", "Tokens/s", "The reply of `f16`"], lossless),
    }
