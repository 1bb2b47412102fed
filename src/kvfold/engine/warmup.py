"""What an engine measures before its first request: free memory, whether the model can be batched, and costs."""

import time

import torch

from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.memory import PoolMemory
from kvfold.engine.swap import Swap
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import find_models
from kvfold.models.weights.quantized import is_quantized
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import UnsupportedModelError
from kvfold.utils.stats import NATIVE

_TRIAL_TOKENS = 16


@torch.inference_mode()
def check_packing(model: torch.nn.Module) -> None:
    """Raise UnsupportedModelError if a token's logits depend on its index in a packed row, not on its position id."""
    kv_manager, text, neighbour = KVCacheManager(model, Recipe(), 0, None), [3, 4, 5, 6, 7], [8, 9, 2, 8, 9, 2, 8, 9, 2]
    causal_lm, forward = find_models(model)[0], kv_manager.runner.forward
    if causal_lm.get_output_embeddings() is None:
        raise UnsupportedModelError(f"{type(causal_lm).__name__} gives no logits. Load it with AutoModelForCausalLM.")
    expected = forward([kv_manager.begin(kv_manager.empty(), text, len(text))], [len(text) - 1])
    if kv_manager.runner.decoder_name == NATIVE:  # whose families all go by the position
        return
    forward([begun := kv_manager.begin(kv_manager.empty(), text[:-1], len(text))], [])
    batches = [
        kv_manager.begin(kv_manager.empty(), neighbour, len(neighbour)),
        kv_manager.begin(begun.commit(), text[-1:]),
    ]
    logits = forward(batches, [len(neighbour)])
    tolerance = 1e-2 if causal_lm.dtype == torch.float32 and not is_quantized(causal_lm) else 0.25
    if (logits - expected).norm() > tolerance * expected.norm():
        raise UnsupportedModelError(
            f"An engine cannot run {type(causal_lm).__name__}: its logits change when requests share a pass. "
            "kvfold.Cache still works with it."
        )


@torch.inference_mode()
def measure_costs(memory: PoolMemory, swap: Swap | None) -> None:
    """Make a first estimate of the cost of each way to preempt. Real steps and swaps then refine it."""
    kv_manager, kv_cache = memory.kv_manager, memory.kv_manager.empty()
    count = min(_TRIAL_TOKENS, kv_manager.context_length - 1)
    for rate, ids, prompt in ((memory.prefill_rate, [1] * count, count), (memory.decode_rate, [1], None)):
        began = time.perf_counter()
        kv_manager.runner.forward([batch := kv_manager.begin(kv_cache, ids, prompt)], [0])
        kv_cache = batch.commit()
        rate.add(time.perf_counter() - began, len(ids))
    if swap:
        swap.calibrate(kv_cache)


def default_capacity(device: torch.device) -> int:
    """Return the size of an engine's pool when none is given."""
    # Other programs need the CPU's memory too, and finished caches will fill whatever the pool may take.
    return free_memory(str(device)) * (3 if device.type == "cuda" else 1) // 4
