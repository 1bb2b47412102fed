"""Runs llama.cpp for benchmarks/llama.py, in its own environment: a JSON line in, a JSON line out."""

import ctypes
import functools
import json
import sys
import time

import llama_cpp as llama
import numpy as np

TYPES = {"f16": llama.GGML_TYPE_F16, "q8_0": llama.GGML_TYPE_Q8_0, "q4_0": llama.GGML_TYPE_Q4_0}
contexts = {}


@llama.llama_log_callback
def silence(level, text, data):
    pass


@functools.cache
def model_at(path):
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model, f"llama.cpp cannot load {path}"
    return model


class Context:
    def __init__(self, path, cache, flash, rows, tokens, threads, chunk):
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_seq_max = rows * (tokens + -tokens % 256), tokens, rows
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.n_ubatch = int(flash), chunk
        settings.type_k, settings.type_v = TYPES[cache], TYPES[cache if flash else "f16"]  # it refuses other values
        self.handle, self.rows, self.length = llama.llama_init_from_model(model_at(path), settings), rows, 0
        assert self.handle, "llama.cpp refuses these settings"
        self.batch = llama.llama_batch_init(max(tokens, rows), 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model_at(path)))

    def timed(self, ids, rows):
        """Only llama.cpp's own call counts."""
        batch = self.batch
        batch.n_tokens = rows * len(ids)
        for place in range(batch.n_tokens):
            row, column = divmod(place, len(ids))
            batch.token[place], batch.pos[place], batch.n_seq_id[place] = ids[column], self.length + column, 1
            batch.seq_id[place][0], batch.logits[place] = row, column == len(ids) - 1
        began = time.perf_counter()
        assert llama.llama_decode(self.handle, batch) == 0
        logits = llama.llama_get_logits_ith(self.handle, -1)
        seconds = time.perf_counter() - began
        self.length += len(ids)
        return np.ctypeslib.as_array(logits, [self.vocabulary]).copy(), seconds


def create(name, **settings):
    contexts[name] = Context(**settings)


def close(name):
    llama.llama_free(contexts.pop(name).handle)


def prefill(name, ids):
    """The first row prefills the prompt, and each other gets a copy of its own."""
    context = contexts[name]
    llama.llama_memory_clear(llama.llama_get_memory(context.handle), False)
    context.length = 0
    seconds = context.timed(ids, 1)[1]
    state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context.handle, 0))()
    llama.llama_state_seq_get_data(context.handle, state, len(state), 0)
    for row in range(1, context.rows):
        assert llama.llama_state_seq_set_data(context.handle, state, len(state), row)
    return seconds, context.rows * len(state)


def decode(name, ids, path):
    logits, seconds = zip(*(contexts[name].timed([token], contexts[name].rows) for token in ids), strict=True)
    np.save(path, np.stack(logits))
    return sum(seconds)


def describe():
    return f"llama-cpp-python {llama.__version__}: {llama.llama_print_system_info().decode()}"


llama.llama_log_set(silence, None)
llama.llama_backend_init()
for line in sys.stdin:
    function, options = json.loads(line)
    print(json.dumps(globals()[function](**options)), flush=True)
