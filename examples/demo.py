"""A real model answers a question about a real document, with transformers' cache and with kvfold's."""

import time
from pydoc_data.topics import topics

import transformers

import kvfold

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAPTERS = ["assignment", "function", "exceptions", "with"]
RECIPES = ["q4", "recall"]
QUESTION = 'According to the text above, what is the "with" statement used for? Answer in one sentence.'
ROW = "{:<14} {:>10} {:>12} {:>9}  {}"


class TimedStreamer(transformers.TextStreamer):
    """Prints the answer as it comes, and notes when the prompt and each output token arrive."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)


def mebibytes(size):
    return f"{size / 2**20:.1f} MiB"


transformers.logging.disable_progress_bar()
model, tokenizer = kvfold.load_model(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
document = "\n".join(topics[chapter] for chapter in CHAPTERS)
messages = [{"role": "user", "content": f"{document}\n\n{QUESTION}"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(f"{MODEL} gets {len(CHAPTERS)} chapters of Python's language reference: {prompt.input_ids.shape[1]:,} tokens.")
print(f"Question: {QUESTION}")

rows = [ROW.format("Cache", "Memory", "First token", "Tokens/s", "Kernel")]
caches = {"DynamicCache": transformers.DynamicCache(config=model.config)}
caches |= {f"kvfold {recipe}": kvfold.Cache(model, recipe) for recipe in RECIPES}
for name, cache in caches.items():
    print(f"\n{name}:", flush=True)
    streamer = TimedStreamer(tokenizer)
    model.generate(**prompt, cache=cache, max_new_tokens=64, do_sample=False, streamer=streamer)
    if isinstance(cache, kvfold.Cache):
        size, kernel = cache.stats().bytes, cache.stats().kernel
    else:
        size, kernel = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers), "torch"
    began, first, *later = streamer.times
    speed = f"{len(later) / (later[-1] - first):.1f}" if later else "-"
    rows.append(ROW.format(name, mebibytes(size), f"{first - began:.1f} s", speed, kernel))

print("", *rows, sep="\n")
print(f"\nThe model runs in {str(model.dtype).removeprefix('torch.')}. A 16-bit cache would take", end=" ")
q4, recall = (caches[f"kvfold {recipe}"].stats() for recipe in RECIPES)
print(f"{mebibytes(q4.bytes_16bit)}: q4 holds {q4.ratio:.1f}x less, and recall {recall.ratio:.1f}x.")
print(f"recall keeps another {mebibytes(recall.offloaded_bytes)} in a file, which the system caches while it can.")
