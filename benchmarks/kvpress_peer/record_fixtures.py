"""Records what kvpress keeps of a tiny model's cache, for the tests. Run it in kvpress's own environment."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import kvpress
import torch
from transformers import DynamicCache

TESTS = Path(__file__).parents[2] / "tests"
sys.path.insert(0, str(TESTS))
from oracle_model import NEXT_TOKEN, PROMPT, oracle_model  # noqa: E402

TOKENS = PROMPT.shape[1]
COUNTERPARTS = {
    "streaming(keep=0.25)": kvpress.StreamingLLMPress(0.75),
    "snapkv(keep=0.5, window=64)": kvpress.SnapKVPress(0.5),
    "snapkv(keep=0.25)": kvpress.SnapKVPress(0.75, window_size=32),
    "snapkv(keep=0.5, window=64)+adakv": kvpress.AdaKVPress(kvpress.SnapKVPress(0.5)),
    "snapkv(keep=0.5)+pyramid(beta=4)": kvpress.PyramidKVPress(0.5, window_size=32, beta=4),
    "snapkv(keep=0.75)+pyramid": kvpress.PyramidKVPress(0.25, window_size=32),
    "snapkv(keep=0.25)+pyramid": kvpress.PyramidKVPress(0.75, window_size=32),
    "keydiff(keep=0.25)": kvpress.KeyDiffPress(0.75),
    "keydiff(keep=0.25)+adakv(floor=0.9)": kvpress.AdaKVPress(kvpress.KeyDiffPress(0.75), alpha_safeguard=0.9),
    "expected(keep=0.25)": kvpress.ExpectedAttentionPress(0.75),
    "expected(keep=0.5, epsilon=0.01)+adakv": kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(0.5, epsilon=0.01)),
    "kvzip(keep=0.25, chunk=128)": kvpress.KVzipPress(0.75, chunk_size=128),
}


def prefilled(model, press):
    cache = DynamicCache()
    with press(model):
        model(input_ids=PROMPT, past_key_values=cache)
    return cache


def kept_sets(press):
    """For each layer and KV head, a hexadecimal number with a bit for each kept position."""
    model = oracle_model()
    full, cache = model(PROMPT).past_key_values, prefilled(model, press)
    layers = []
    for whole, pressed, layer in zip(full.layers, cache.layers, model.model.layers, strict=True):
        positions = torch.cdist(pressed.values[0], whole.values[0]).argmin(-1)
        kept = torch.zeros(len(positions), TOKENS, dtype=torch.bool).scatter(1, positions, True)
        if (masked := getattr(layer.self_attn, "masked_key_indices", None)) is not None:
            kept[masked[1], masked[2]] = False
        layers.append([f"{sum(1 << position for position in head.nonzero()[:, 0].tolist()):x}" for head in kept])
    return layers


def observed_attention():
    scores = []

    class Recorder(kvpress.ObservedAttentionPress):
        def score(self, *arguments):
            scores.append(super().score(*arguments))
            return scores[-1]

    prefilled(oracle_model("eager"), Recorder(0.5))
    return [float(f"{score:.6g}") for score in scores[-1][0, -1, ::4].tolist()]


def logits_after_rerotation():
    model = oracle_model()
    cache = prefilled(model, kvpress.KeyRerotationPress(kvpress.StreamingLLMPress(0.75)))
    return [round(logit, 6) for logit in model(NEXT_TOKEN, past_key_values=cache).logits[0, 0, :32].tolist()]


with torch.no_grad():
    recorded = {
        "kvpress": version("kvpress"),
        "kept": {recipe: kept_sets(press) for recipe, press in COUNTERPARTS.items()},
        "observed_attention_of_the_last_head": observed_attention(),
        "logits_after_rerotation": logits_after_rerotation(),
    }
(TESTS / "fixtures/kvpress.json").write_text(json.dumps(recorded, indent=1) + "\n")
