"""Quantises and runs one model for record_fixtures.py, in llama.cpp's own environment: JSON in, JSON out."""

import ctypes
import json
import sys

import llama_cpp as llama


@llama.llama_log_callback
def only_errors(level, text, data):
    if level == 4:
        sys.stderr.write(text.decode())


llama.llama_log_set(only_errors, None)
job = json.loads(sys.argv[1])
if not job["kind"].endswith("F16"):
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{job['kind']}")
    if "embedding" in job:
        settings.token_embedding_type = getattr(llama, f"GGML_TYPE_{job['embedding']}")
    assert llama.llama_model_quantize(job["source"].encode(), job["path"].encode(), ctypes.byref(settings)) == 0
floats = {"type_k": llama.GGML_TYPE_F32, "type_v": llama.GGML_TYPE_F32}
model = llama.Llama(job["path"], n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **floats)
model.eval(job["ids"])
vocabulary = llama.llama_model_get_vocab(model.model)
result = {
    "logits": model.scores[: len(job["ids"])].tolist(),
    "tokens": [model.tokenize(text.encode(), special=True) for text in job["texts"]],
    "endings": [token for token in range(model.n_vocab()) if llama.llama_vocab_is_eog(vocabulary, token)],
}
print(json.dumps(result))
