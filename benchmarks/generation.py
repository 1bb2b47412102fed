"""Whole-model speed, size and fidelity beside transformers' DynamicCache and QuantizedCache.

python benchmarks/generation.py --text wikitext2_test.txt
"""

import argparse
import functools
from pathlib import Path

from transformers import AutoModelForCausalLM, QuantizedCache

from kvfold import Recipe
from kvfold.cli.bench import print_results
from kvfold.cli.output import note
from kvfold.models.loading import load_tokenizer, open_source
from kvfold.tools.evaluation.bench import compare, contenders_for, passages
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.text import read_text, sample_text

EVERY_FORMAT = ["exact", "q8", "q4", "q2", "kivi(bits=4)", "kivi"]

# name: (batch, context, steps, decode repeats, prefill repeats, recipes)
CASES = {
    "long": (1, 7680, 128, 3, 1, ["exact", "q4"]),
    "batch": (8, 2048, 128, 3, 1, ["exact", "q4"]),
    "short": (1, 128, 128, 3, 3, ["exact", "q4"]),
    "prefill": (1, 4096, 8, 1, 3, ["exact", "q4"]),
    "formats": (4, 2048, 128, 1, 1, EVERY_FORMAT),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    arguments = parser.parse_args()
    text = read_text(arguments.text) if arguments.text else sample_text()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")  # so that only the cache differs
    tokenizer = load_tokenizer(open_source(arguments.model))
    note(describe_machine())
    for name in arguments.cases or CASES:
        batch, context, steps, repeats, prefill_repeats, recipes = CASES[name]
        contenders = contenders_for(model, map(Recipe.parse, recipes))
        contenders["QuantizedCache, 4 bits"] = functools.partial(QuantizedCache, "hqq", model.config, nbits=4)
        ids = passages(model, tokenizer, text, batch, context + steps)
        results = compare(model, contenders, ids, steps=steps, repeats=repeats, prefill_repeats=prefill_repeats)
        note(f"\n{name}: {batch} x {context:,} tokens, {steps} steps, kernel {results[1].kernel}\n")
        print_results(results)
        print(f"\nThe largest error of a logit with `exact` is {results[1].max_logit_error:.1e}.", flush=True)


if __name__ == "__main__":
    main()
