"""Recipes side by side on one document: their size, loss, recall and step time."""

import argparse
import functools
import inspect
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import kvfold
from benchmarks.record import WORK, Inputs, Json, timed
from benchmarks.tables import kl_text, mean_kl, table
from kvfold import Cache, Calibration, Recipe
from kvfold.models.loading import load
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.tools.evaluation.bench import differences_between, timed_pass
from kvfold.tools.evaluation.shared import Recording, SharedPrefill
from kvfold.utils.text import read_text, sample_text

CONTEXT, STEPS, TURN_STEPS = 4096, 128, 8
BASELINE = "f16"
_KEY_OWNERS = "fox", "whale", "spider", "camel", "penguin"
_CALIBRATION_PASSAGES = {"kvtc": 9, "kvzap": 6}  # these fit large matrices, and the others get three


def take_turns(contenders: dict[str, tuple[torch.nn.Module, object]], ids: Tensor) -> dict[str, Json]:
    """Decode `ids` [1, steps] with each model and cache in turns. KL is against the first contender."""
    results: dict[str, Json] = {name: {"turn_s": [], "kl": []} for name in contenders}
    for turn in ids.split(TURN_STEPS, dim=1):
        expected = None
        for name, (model, cache) in contenders.items():
            logits, seconds = zip(*(timed_pass(model, token, cache) for token in turn.split(1, dim=1)), strict=True)
            expected = torch.cat(logits) if expected is None else expected
            results[name]["turn_s"].append(sum(seconds))
            results[name]["kl"] += differences_between(expected, torch.cat(logits))[:, 0].tolist()
    return results


def step_ms(turn_s: Sequence[float]) -> float:
    return 1000 * sum(turn_s) / (len(turn_s) * TURN_STEPS)


class Study:
    """The document is from the second half of the text, with five pass keys in it. Calibration reads the first half."""

    def __init__(self, name: str, inputs: Inputs, weights: str | None = None) -> None:
        self.name, self._text = name, read_text(inputs.text)
        self.model, self.tokenizer = load(name, "float32", weights=weights)
        self._opening, self.closing = ChatTemplate(self.tokenizer).around_user_text()
        self.ids = [*self._opening, *self._encode(self._text[len(self._text) // 2 :][:60_000])]
        generator = random.Random(0)
        self._keys = {owner: generator.randrange(10_000, 100_000) for owner in _KEY_OWNERS}
        for place, (owner, key) in enumerate(self._keys.items()):
            at = CONTEXT * (2 * place + 1) // 10
            self.ids[at:at] = self._encode(f"\nThe pass key of the {owner} is {key}. Remember it.\n")
        self.document, self.following = torch.tensor([self.ids[: CONTEXT + STEPS]]).split([CONTEXT, STEPS], dim=1)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def calibration(self, recipes: Sequence[str]) -> Calibration | None:
        """Fit each method to passages of the text, of Python's language reference and of its standard library."""
        texts = self._text[:200_000], sample_text()[:200_000], inspect.getsource(argparse)
        passages = [torch.tensor(self._encode(text))[:18_432].view(3, -1)[:, :2048] for text in texts]
        ids, parts = torch.stack(passages, dim=1).flatten(0, 1), []
        ids[:, 0] = self._opening[0]
        (folder := WORK / Path(self.name).name).mkdir(parents=True, exist_ok=True)
        wanted = {key: recipe for recipe in map(Recipe.parse, recipes) for key in recipe.calibrated_as}
        wanted.pop("compact", None)  # for which it is optional
        for key, recipe in wanted.items():
            if not (path := folder / f"{key}.safetensors").exists():
                with torch.enable_grad():
                    text = ids[: _CALIBRATION_PASSAGES.get(key, 3)]
                    kvfold.calibrate(self.model, recipe, text, tokenizer=self.tokenizer).save(path)
            parts.append(Calibration.load(path))
        arrays = {name: array for part in parts for name, array in part.arrays.items()}
        keys = [key for part in parts for key in part.parts]
        return Calibration({**parts[0].about, "parts": keys}, arrays) if parts else None

    def _shared(self, recipe: str) -> SharedPrefill:
        return SharedPrefill(self.model, self.tokenizer, None, self.calibration([recipe]))

    @functools.cached_property
    def _recording(self) -> tuple[Recording, float]:
        return timed(lambda: self._shared(BASELINE).record(self.document))

    def _filled(self, shared: SharedPrefill, recipe: Recipe) -> tuple[Cache, Json]:
        """Fill a cache from the one recorded prefill. Under a storage codec, it goes through a file."""
        recording, prefill_s = self._recording
        if not recipe.storage_codec:
            cache, seconds = timed(lambda: shared.fill(recipe, recording))
            return cache, {"ratio": cache.stats().ratio, "prefill_s": prefill_s + seconds}
        (cache := shared.empty(recipe)).state.fill(recording.layers, recording.states)
        with tempfile.TemporaryDirectory() as folder:
            seconds = timed(lambda: cache.save(Path(folder, "cache")))[1]
            ratio = cache.stats().bytes_16bit / Path(folder, "cache").stat().st_size
            loaded = Cache.load(self.model, Path(folder, "cache"), calibration=shared.calibration)
        return loaded, {"ratio": ratio, "prefill_s": prefill_s + seconds}

    def _prefilled(self, shared: SharedPrefill, recipe: Recipe) -> tuple[Cache, Json]:
        cache = shared.empty(recipe)
        seconds = timed(lambda: cache.prefill(self.document, chunk_size=CONTEXT, tokenizer=self.tokenizer))[1]
        return cache, {"ratio": cache.stats().ratio, "prefill_s": seconds}

    def _recalls(self, shared: SharedPrefill, cache: Cache, owner: str) -> bool:
        question, reply = f"\n\nWhat is the pass key of the {owner}?", f"The pass key of the {owner} is"
        prompt = torch.tensor([[*self._encode(question), *self.closing, *self._encode(reply)]])
        return shared.continues_with(cache, prompt, shared.encode(f" {self._keys[owner]}"))

    def compare(self, recipes: Sequence[str], shares_prefill: bool = False) -> dict[str, Json]:
        """Measure the recipes beside a 16-bit cache. No question is in view when a cache is compressed."""
        contenders, results = {}, {}
        self._shared(BASELINE).empty(Recipe()).prefill(self.document[:, :256])  # warms up
        for name in (BASELINE, *recipes):
            shared = self._shared(name)
            cache, results[name] = (self._filled if shares_prefill else self._prefilled)(shared, Recipe.parse(name))
            results[name]["keys"] = [self._recalls(shared, cache, owner) for owner in self._keys]
            contenders[name] = self.model, cache
        return {name: results[name] | steps for name, steps in take_turns(contenders, self.following).items()}


def recipe_table(*groups: dict[str, Json]) -> str:
    """Times are relative to the 16-bit cache that took turns with each group."""
    rows = {}
    for group in groups:
        for name, result in group.items():
            rows[name] = rows.get(name) or [
                f"`{name}`",
                f"{result['ratio']:.1f}x",
                kl_text(mean_kl(result["kl"])),
                f"{sum(result['keys'])} of {len(result['keys'])}",
                f"{result['prefill_s'] - group[BASELINE]['prefill_s']:+.1f} s",
                f"{step_ms(result['turn_s']) / step_ms(group[BASELINE]['turn_s']):.2f}",
            ]
    first = groups[0][BASELINE]
    header = "Recipe", "Below 16 bits", "KL (95% interval)", "Pass keys", "Added to the prefill", "Step time"
    note = f"Step times are multiples of `f16`'s, which is {step_ms(first['turn_s']):.1f} ms."
    return f"{table(header, rows.values())}\n\n{note}"
