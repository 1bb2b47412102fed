"""Runs kvpress for benchmarks/suite/methods.py, in kvpress's own environment: a JSON line in, a JSON line out."""

import json
import sys
import time

import kvpress
import torch
from transformers import AutoModelForCausalLM, DynamicCache

PRESSES = {
    "StreamingLLM": kvpress.StreamingLLMPress,
    "SnapKV": kvpress.SnapKVPress,
    "Ada-SnapKV": lambda ratio: kvpress.AdaKVPress(kvpress.SnapKVPress(ratio)),
    "PyramidKV": kvpress.PyramidKVPress,
    "KeyDiff": kvpress.KeyDiffPress,
    "ExpectedAttention": kvpress.ExpectedAttentionPress,
    "Ada-ExpectedAttention": lambda ratio: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(ratio, epsilon=0.01)),
}

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
attentions = [layer.self_attn for layer in model.model.layers]
caches = {}  # by name: the cache, and the keys that kvpress masks in each layer


def take_masks():
    masks = [getattr(attention, "masked_key_indices", None) for attention in attentions]
    for attention in attentions:
        attention.masked_key_indices = None
    return masks


class EveryPress(kvpress.BasePress):
    """Lets many presses compress one prefill, each into a cache of its own."""

    def __init__(self, presses):
        self.presses = presses

    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        for name, press in self.presses.items():
            cache, masks = caches.setdefault(name, (DynamicCache(), []))
            cache.update(*press.compress(module, hidden_states, keys, values, attentions, kwargs), module.layer_idx)
            masks.append(getattr(module, "masked_key_indices", None))
            module.masked_key_indices = None
        return keys, values


def copied(cache):
    return DynamicCache([(layer.keys.clone(), layer.values.clone()) for layer in cache.layers])


def prefill(ids, keeps, presses):
    caches.clear()
    take_masks()
    ids, full = torch.tensor([ids]), DynamicCache()
    chosen = {f"{name} {keep}": PRESSES[name](1 - keep) for name in presses if name != "KVzip" for keep in keeps}

    class EveryKVzip(kvpress.KVzipPress):
        def compress_post(self, model):
            for keep in keeps:
                self.compression_ratio = 1 - keep
                super().compress_post(model)
                caches[f"KVzip {keep}"] = copied(full), take_masks()

    with EveryKVzip(0.5 if "KVzip" in presses else 0.0)(model), EveryPress(chosen)(model):
        model(input_ids=ids, past_key_values=full, logits_to_keep=1)
    caches["full"] = full, take_masks()
    return {
        name: sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        for name, (cache, _) in caches.items()
    }


def decode(ids, position):
    """For each cache, the seconds that these steps take, and each one's KL divergence from the full cache."""
    results, expected = {}, None
    for name in sorted(caches, key=lambda name: name != "full"):
        cache, masks = caches[name]
        for attention, mask in zip(attentions, masks, strict=True):
            attention.masked_key_indices = mask
        began = time.perf_counter()
        logits = [
            model(
                torch.tensor([[token]]), past_key_values=cache, position_ids=torch.tensor([[position + step]])
            ).logits[0]
            for step, token in enumerate(ids)
        ]
        seconds = time.perf_counter() - began
        actual = torch.cat(logits).double().log_softmax(-1)
        expected = actual if expected is None else expected
        results[name] = {"seconds": seconds, "kl": (expected.exp() * (expected - actual)).sum(-1).tolist()}
    return results


with torch.no_grad():
    for line in sys.stdin:
        command, arguments = json.loads(line)
        print(json.dumps({"prefill": prefill, "decode": decode}[command](**arguments)), flush=True)
