"""Runs llama.cpp for client.py, in its own environment: a JSON line in, a JSON line out."""

import ctypes
import functools
import io
import json
import struct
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

    def timed(self, ids, rows, all_logits=False):
        """Only llama.cpp's own call counts."""
        batch = self.batch
        batch.n_tokens = rows * len(ids)
        for place in range(batch.n_tokens):
            row, column = divmod(place, len(ids))
            batch.token[place], batch.pos[place], batch.n_seq_id[place] = ids[column], self.length + column, 1
            batch.seq_id[place][0], batch.logits[place] = row, all_logits or column == len(ids) - 1
        began = time.perf_counter()
        assert llama.llama_decode(self.handle, batch) == 0
        logits = llama.llama_get_logits_ith(self.handle, -1)
        seconds = time.perf_counter() - began
        self.length += len(ids)
        return np.ctypeslib.as_array(logits, [self.vocabulary]).copy(), seconds

    def clear(self):
        llama.llama_memory_clear(llama.llama_get_memory(self.handle), False)
        self.length = 0

    def state(self):
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self.handle, 0))()
        llama.llama_state_seq_get_data(self.handle, state, len(state), 0)
        return state


def create(name, **settings):
    contexts[name] = Context(**settings)


def close(name):
    llama.llama_free(contexts.pop(name).handle)


def prefill(name, ids):
    """The first row prefills the prompt, and each other gets a copy of its own."""
    context = contexts[name]
    context.clear()
    seconds, state = context.timed(ids, 1)[1], context.state()
    for row in range(1, context.rows):
        assert llama.llama_state_seq_set_data(context.handle, state, len(state), row)
    return seconds, context.rows * len(state)


def fill(name, ids, tokens):
    """Prefill the ids, and give every row their keys and values again and again, up to this many tokens."""
    context = contexts[name]
    context.clear()
    context.timed(ids, 1)
    state = repeated(io.BytesIO(bytes(context.state())), tokens // len(ids))
    for row in range(context.rows):
        array = (ctypes.c_uint8 * len(state)).from_buffer(state)
        assert llama.llama_state_seq_set_data(context.handle, array, len(state), row)
        assert llama.llama_memory_seq_pos_max(llama.llama_get_memory(context.handle), row) == tokens - 1
    context.length = tokens


def repeated(state, times):
    """Return a sequence's state with its tokens repeated. The layout is that of llama_kv_cache::state_write."""
    result = bytearray(state.read(12))

    def copy(fields):
        result.extend(data := state.read(struct.calcsize(fields)))
        return struct.unpack(fields, data)

    (count,) = struct.unpack("<I", state.read(4))
    state.read(12 * count)
    result += struct.pack("<I", count * times)
    result += b"".join(struct.pack("<iIi", position, 1, 0) for position in range(count * times))
    are_values_transposed, layers, _, _ = copy("<4I")
    for _ in range(layers * (1 if are_values_transposed else 2)):
        result += state.read(count * copy("<iQ")[1]) * times
    for _ in range(layers * are_values_transposed):
        _, itemsize, channels = copy("<iII")
        rows = np.frombuffer(state.read(channels * count * itemsize), np.uint8).reshape(channels, -1)
        result += np.tile(rows, times).tobytes()
    return result + state.read()


def extend(name, ids):
    return contexts[name].timed(ids, 1)[1]


def all_logits(name, ids, path):
    context = contexts[name]
    context.clear()
    context.timed(ids, 1, all_logits=True)
    np.save(path, np.ctypeslib.as_array(llama.llama_get_logits(context.handle), [len(ids), context.vocabulary]))


def quantize(source, target, kind):
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)) == 0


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
