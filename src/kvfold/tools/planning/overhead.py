"""Estimates what a command holds beside the weights and the caches. benchmarks/memory.py checks it."""

from kvfold.models.anatomy import Layer
from kvfold.models.configs import Config

_INTERPRETER_BYTES = 560 << 20  # Python with torch and transformers, and a store's buffers
_SERVER_BYTES = 96 << 20
_CUDA_CONTEXT_BYTES = 640 << 20
_TOKENIZER_BYTES_PER_ENTRY = 1536
_CHUNK_TOKENS = 1024
_MAX_RUNNING = 128
# How many tensors of each width a layer holds at once, with the room that the allocator loses between them.
_MLP_TENSORS, _HIDDEN_TENSORS, _LOGITS_TENSORS = 7, 40, 4


def overhead_bytes(
    config: Config, layers: list[Layer], tokens: int, users: int, *, on_cpu: bool, serves: bool, loading: int = 0
) -> int:
    """Return the bytes of the interpreter and the tokenizer, or of a GPU's context, plus a chunk's activations.

    `loading` is what is held only while the weights load, and so before any activations.
    """
    working = max(activation_bytes(config, layers, tokens, users), loading)
    if not on_cpu:
        return _CUDA_CONTEXT_BYTES + working
    tokenizer = _TOKENIZER_BYTES_PER_ENTRY * config.count("vocab_size")
    return _INTERPRETER_BYTES + _SERVER_BYTES * serves + tokenizer + working


def activation_bytes(config: Config, layers: list[Layer], tokens: int, users: int) -> int:
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    sizes = config.get("intermediate_size")
    inner = max(sizes) if isinstance(sizes, list) and sizes else sizes if isinstance(sizes, int) else 4 * hidden
    attentions = [layer.attention for layer in layers if layer.attention]
    widest = max([hidden, *(layer.query_heads * layer.head.key_width for layer in attentions)])
    chunk = min(tokens * users, _CHUNK_TOKENS) * (_MLP_TENSORS * inner + _HIDDEN_TENSORS * widest)
    return 4 * (chunk + _LOGITS_TENSORS * min(users, _MAX_RUNNING) * vocabulary)
