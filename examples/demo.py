"""A real model answers a question about a real document, with the stock cache and with kvfold."""

from pydoc_data.topics import topics

from transformers import DynamicCache

import kvfold
from kvfold.cli.conversation import Conversation, Sampling
from kvfold.cli.output import print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import stock_cache_bytes
from kvfold.utils.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAPTERS = ["assignment", "function", "exceptions", "with"]
RECIPES = ["q4", "recall"]
QUESTION = 'According to the text above, what is the "with" statement used for? Answer in one sentence.'

model, tokenizer = load(MODEL)
document = "\n".join(topics[chapter] for chapter in CHAPTERS)
print(f"{MODEL} reads {len(CHAPTERS)} chapters of Python's language reference.\nQuestion: {QUESTION}")

rows = []
caches = {"DynamicCache": DynamicCache(config=model.config)}
caches |= {f"kvfold {recipe}": kvfold.Cache(model, recipe) for recipe in RECIPES}
for name, cache in caches.items():
    print(f"\n{name}:", flush=True)
    # In one pass, which is the stock cache's fastest way to read a prompt.
    conversation = Conversation(model, tokenizer, cache, chunk_tokens=8192)
    reply = conversation.ask(
        f"{document}\n\n{QUESTION}", Sampling(64), on_text=lambda text: print(text, end="", flush=True)
    )
    print()
    if isinstance(cache, kvfold.Cache):
        size, kernel = cache.stats().bytes, cache.stats().kernel
    else:
        size, kernel = stock_cache_bytes(cache), "torch"
    speeds = f"{reply.first_token_s:.1f} s", f"{reply.tokens_per_s:.1f}"
    rows.append([name, f"{reply.prompt_tokens:,}", format_size(size), *speeds, kernel])

print()
print_table(["Cache", "Prompt tokens", "Memory", "First token", "Tokens/s", "Kernel"], rows)
print(f"\nThe model runs in {str(model.dtype).removeprefix('torch.')}. A 16-bit cache would take", end=" ")
q4, recall = (caches[f"kvfold {recipe}"].stats() for recipe in RECIPES)
print(f"{format_size(q4.bytes_16bit)}: q4 holds {q4.ratio:.1f}x less, and recall {recall.ratio:.1f}x.")
print(f"recall keeps another {format_size(recall.offloaded_bytes)} in a file, which the system caches while it can.")
