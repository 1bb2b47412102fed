"""The 1.7B model beside llama.cpp with as many bits a weight. Short trials find its fastest setting for each row."""

import functools
import itertools
import time
from dataclasses import replace

import torch

import kvfold
from benchmarks.llama_peer.client import Context, Setting, Worker
from benchmarks.record import LARGE, Inputs, Json, Record, timed
from benchmarks.study import STEPS, TURN_STEPS, step_ms
from benchmarks.tables import table
from kvfold.cache.layer_tokens import LayerTokens
from kvfold.cache.model_runner import observe
from kvfold.tools.evaluation import bench
from kvfold.utils.text import read_text

PEER_WEIGHTS = {"q4": ["Q4_0", "Q4_K_M"], "q8": ["Q8_0"]}
SHAPES = {"Decode at 128 tokens": (1, 128), "Decode at 7,680 tokens": (1, 7680), "Decode 8 x 2,048 tokens": (8, 2048)}
RECIPES = "f16", "q4"
FILLING_TOKENS, TRIAL_STEPS = 64, 3
PREFILL_TOKENS, TRIAL_TOKENS = 4096, 512
_SETTLING_SECONDS = 0.05  # for the other process's threads to stop spinning


class Race:
    def __init__(self, inputs: Inputs) -> None:
        self.worker, self._model = Worker(), functools.cache(lambda weights: kvfold.load_model(LARGE, weights=weights))
        tokenizer, text = kvfold.load_tokenizer(LARGE), read_text(inputs.text)
        self._ids = bench.passages(self._model("q4"), tokenizer, text, 1, PREFILL_TOKENS)[0]
        self._trial_step = functools.cache(self._time_step)
        self._trial_chunk = functools.cache(self._time_chunk)

    def _filled_peer(self, setting: Setting, rows: int, context: int) -> Context:
        peer = Context(self.worker, LARGE, setting, rows, context + STEPS + TRIAL_STEPS)
        peer.fill(self._ids[:FILLING_TOKENS], context)
        peer.decode(self._ids[:1])
        return peer

    def _filled_cache(self, model: torch.nn.Module, recipe: str, rows: int, context: int) -> kvfold.Cache:
        """A step's time does not depend on what a cache holds, so both sides repeat the KV of a short prefill."""
        cache, layers = kvfold.Cache(model, recipe), {}

        def keep(layer: int, new: LayerTokens) -> None:
            sides = (side.repeat(1, 1, 1, context // FILLING_TOKENS, 1) for side in (new.keys, new.values))
            layers[layer] = LayerTokens(*(side.expand(rows, -1, -1, -1, -1) for side in sides))

        cache.state.fill(layers, observe(model, cache.state.kv_cache, self._ids[None, :FILLING_TOKENS], keep)[1])
        bench.timed_pass(model, self._ids[:1].expand(rows, 1), cache)
        return cache

    def _time_step(self, setting: Setting, rows: int, context: int) -> float:
        with self._filled_peer(setting, rows, context) as peer:
            return min(peer.decode(token)[1] for token in self._ids[:TRIAL_STEPS, None])

    def decode(self, weights: str, rows: int, context: int) -> Json:
        """The trials choose among six caches with Q4_0 weights, and then among the weights."""
        caches = [Setting("Q4_0", *cache) for cache in itertools.product(["f16", "q8_0", "q4_0"], [True, False])]
        trials = {setting: self._trial_step(setting, rows, context) for setting in caches}
        settings = [replace(min(trials, key=trials.get), weights=kind) for kind in PEER_WEIGHTS[weights]]
        trials |= {setting: self._trial_step(setting, rows, context) for setting in settings}
        best, model = min(settings, key=trials.get), self._model(weights)
        ours = {recipe: self._filled_cache(model, recipe, rows, context) for recipe in RECIPES}
        turn_s: dict[str, list[float]] = {name: [] for name in ("llama.cpp", *RECIPES)}
        with self._filled_peer(best, rows, context) as peer:
            for turn in self._ids[FILLING_TOKENS:][:STEPS].split(TURN_STEPS):
                time.sleep(_SETTLING_SECONDS)
                turn_s["llama.cpp"].append(peer.decode(turn)[1])
                time.sleep(_SETTLING_SECONDS)
                for recipe, cache in ours.items():
                    turn_s[recipe].append(
                        sum(bench.timed_pass(model, token.expand(rows, 1), cache)[1] for token in turn)
                    )
        return {"setting": str(best), "turn_s": turn_s, "trial_s": {str(key): value for key, value in trials.items()}}

    def _time_chunk(self, setting: Setting) -> float:
        """Time a chunk from the middle of the prompt, whose attention costs as much as the mean chunk's."""
        with Context(self.worker, LARGE, setting, 1, PREFILL_TOKENS) as peer:
            peer.fill(self._ids[:FILLING_TOKENS], (PREFILL_TOKENS - TRIAL_TOKENS) // 2)
            return peer.extend(self._ids[:TRIAL_TOKENS])

    def prefill(self, weights: str) -> Json:
        """llama.cpp's quantised caches are several times slower here, and are left out."""
        settings = [Setting(kind, flash=flash) for kind in PEER_WEIGHTS[weights] for flash in (True, False)]
        best, whole = min(settings, key=self._trial_chunk), {}
        for setting in best, replace(best, chunk=2048):
            with Context(self.worker, LARGE, setting, 1, PREFILL_TOKENS) as peer:
                whole[str(setting)] = peer.prefill(self._ids)[0]
        seconds = {"llama.cpp": min(whole.values())}
        for recipe in RECIPES:
            seconds[recipe] = timed(functools.partial(kvfold.Cache(self._model(weights), recipe).prefill, self._ids))[1]
        trials = {str(setting): self._trial_chunk(setting) for setting in settings}
        return {"setting": min(whole, key=whole.get), "seconds": seconds, "trial_s": trials, "peer_s": whole}


def measure(record: Record, inputs: Inputs) -> None:
    race = Race(inputs)
    record.keep("peer", race.worker, "describe")
    for (name, shape), weights in itertools.product(SHAPES.items(), PEER_WEIGHTS):
        record.keep(f"{name}, {weights}", race.decode, weights, *shape)
    for weights in PEER_WEIGHTS:
        record.keep(f"Prefill, {weights}", race.prefill, weights)


def _speed_rows(measured: Json, weights: str) -> list[list[str]]:
    def cells(times: dict[str, float], style: str) -> list[str]:
        ours = (f"{style.format(times[name])} ({times['llama.cpp'] / times[name]:.1f}x)" for name in RECIPES)
        return [style.format(times["llama.cpp"]), *ours]

    rows = []
    for name in SHAPES:
        result = measured[f"{name}, {weights}"]
        times = {contender: step_ms(turns) for contender, turns in result["turn_s"].items()}
        rows.append([name, *cells(times, "{:.0f} ms"), result["setting"]])
    result = measured[f"Prefill, {weights}"]
    return [*rows, [f"Prefill {PREFILL_TOKENS:,} tokens", *cells(result["seconds"], "{:.1f} s"), result["setting"]]]


def tables(measured: Json) -> dict[str, str]:
    columns = "llama.cpp", "kvfold, 16-bit cache", "kvfold, `q4` cache"
    speed = (
        table([f"{weights[1]}-bit weights", *columns, "llama.cpp's fastest setting"], _speed_rows(measured, weights))
        for weights in PEER_WEIGHTS
    )
    return {
        "headline": table(["", *columns], (row[:-1] for row in _speed_rows(measured, "q4"))),
        "llama-cpp": "\n\n".join(speed),
    }
