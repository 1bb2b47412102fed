"""A real model answers a question about a real document, with the stock cache and with kvfold."""

from pydoc_data.topics import topics

from transformers import DynamicCache

import kvfold
from kvfold.cli.output import print_table
from kvfold.conversation import Conversation, Sampling
from kvfold.models.loading import load
from kvfold.models.stock import stock_cache_bytes
from kvfold.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAPTERS = ["assignment", "function", "exceptions", "with"]
QUESTION = 'According to the text above, what is the "with" statement used for? Answer in one sentence.'

model, tokenizer = load(MODEL)
document = "\n".join(topics[chapter] for chapter in CHAPTERS)
print(f"{MODEL} reads {len(CHAPTERS)} chapters of Python's language reference.\nQuestion: {QUESTION}")

rows = []
for name, cache in (("DynamicCache", DynamicCache(config=model.config)), ("kvfold q4", kvfold.Cache(model, "q4"))):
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
stats = cache.stats()
print(f"\nThe model runs in {str(model.dtype).removeprefix('torch.')}. A 16-bit cache would take", end=" ")
print(f"{format_size(stats.bytes_16bit)}: kvfold's is {stats.ratio:.1f}x smaller than that.")
