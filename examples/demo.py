"""A real model answers two questions about a long document, with transformers' cache and with kvfold's.

python examples/demo.py [MODEL]
"""

import sys
import tempfile
import time
from pydoc_data.topics import topics

import transformers

import kvfold

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAPTERS = "assignment", "function", "exceptions", "with"
QUESTIONS = 'what is the "with" statement used for?', "what is an exception?"
ROW = "{:<34} {:>10} {:>12} {:>9}"


class TimedStreamer(transformers.TextStreamer):
    """Prints the answer as it comes, and notes when each token arrives."""

    def __init__(self):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)


def ask(title, question, open_cache):
    """Answer with the cache that `open_cache(ids)` returns, and add a row to the table."""
    print(f"\n{title}: {question}", flush=True)
    messages = [{"role": "user", "content": f"{document}\n\nAccording to the text above, {question} Answer briefly."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    began, streamer = time.perf_counter(), TimedStreamer()
    cache = open_cache(prompt.input_ids)
    output = model.generate(**prompt, cache=cache, max_new_tokens=48, do_sample=False, streamer=streamer)
    if isinstance(cache, kvfold.Cache):
        size = cache.stats().bytes
    else:
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    _, first, *later = streamer.times
    speed = f"{len(later) / (later[-1] - first):.1f}" if later else "-"
    rows.append(ROW.format(title, f"{size / 2**20:.0f} MiB", f"{first - began:.1f} s", speed))
    return cache, output


transformers.logging.disable_progress_bar()
model, tokenizer = kvfold.load_model(MODEL), kvfold.load_tokenizer(MODEL)
document = "\n".join(topics[chapter] for chapter in CHAPTERS)
rows = [ROW.format("", "KV cache", "First token", "Tokens/s")]
print(f"{MODEL} gets {len(tokenizer.encode(document)):,} tokens of Python's language reference.")

ask("transformers", QUESTIONS[0], lambda ids: transformers.DynamicCache(config=model.config))
with tempfile.TemporaryDirectory() as folder:
    with kvfold.Store(disk=folder) as store:
        store.put(*ask("kvfold q4", QUESTIONS[0], lambda ids: store.open(model, "q4", ids)))
    with kvfold.Store(disk=folder) as store:  # as another process would find it
        cache, _ = ask("kvfold q4, a second question", QUESTIONS[1], lambda ids: store.open(model, "q4", ids))

print("", *rows, sep="\n")
stats = cache.stats()
print(f"\ntransformers' cache is float32, like the model. In 16 bits it takes {stats.bytes_16bit / 2**20:.0f} MiB.")
print(f"The second question found the document's cache on disk. The kernel was {stats.kernel}.")
