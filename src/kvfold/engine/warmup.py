"""The short passes that an engine runs before its first request."""

import time

import torch

from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.memory import PoolMemory
from kvfold.engine.swap import Swap
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import find_models
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import UnsupportedModelError
from kvfold.utils.stats import NATIVE

_TRIAL_TOKENS = 16


@torch.inference_mode()
def check_packing(model: torch.nn.Module) -> None:
    """Refuse a model for which a token's place in the row counts, and not the position that it is given."""
    caches, text, other = KVCacheManager(model, Recipe(), 0, None), [3, 4, 5, 6, 7], [8, 9, 2, 8, 9, 2, 8, 9, 2]
    whole, forward = find_models(model)[0], caches.runner.forward
    if whole.get_output_embeddings() is None:
        raise UnsupportedModelError(f"{type(whole).__name__} gives no logits. Load it with AutoModelForCausalLM.")
    expected = forward([caches.begin(caches.empty(), text, len(text))], [len(text) - 1])
    if caches.runner.decoder_name == NATIVE:  # whose families all go by the position
        return
    forward([begun := caches.begin(caches.empty(), text[:-1], len(text))], [])
    batches = [caches.begin(caches.empty(), other, len(other)), caches.begin(begun.commit(), text[-1:])]
    found = forward(batches, [len(other)])
    tolerance = 1e-2 if whole.dtype == torch.float32 else 0.25
    if (found - expected).norm() > tolerance * expected.norm():
        raise UnsupportedModelError(
            f"An engine cannot run {type(whole).__name__}: its logits change when requests share a pass. "
            "kvfold.Cache still works with it."
        )


@torch.inference_mode()
def measure_costs(memory: PoolMemory, swap: Swap | None) -> None:
    """Make a first estimate of the cost of each way to preempt. Real steps and swaps then take over."""
    caches, kv_cache = memory.caches, memory.caches.empty()
    count = min(_TRIAL_TOKENS, caches.context_length - 1)
    for rate, ids, prompt in ((memory.prefill_rate, [1] * count, count), (memory.decode_rate, [1], None)):
        began = time.perf_counter()
        caches.runner.forward([batch := caches.begin(kv_cache, ids, prompt)], [0])
        kv_cache = batch.commit()
        rate.add(time.perf_counter() - began, len(ids))
    if swap:
        swap.calibrate(kv_cache)


def default_capacity(device: torch.device) -> int:
    # Other programs need the CPU's memory too, and finished caches will fill whatever the pool may take.
    return free_memory(str(device)) * (3 if device.type == "cuda" else 1) // 4
