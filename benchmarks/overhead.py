"""The part of a decode step that is spent outside the native layers and head, in `Engine` and through `generate()`.

python benchmarks/overhead.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.kernels import _native
from kvfold.tools.evaluation.machine import describe_machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class NativeClock:
    """Notes when each call of the native decoder begins, and how long it and the head's own call take."""

    def __init__(self) -> None:
        self.calls: list[list[float]] = []
        forward, linear = _native.Decoder.forward, _native.linear

        def timed(decoder: _native.Decoder, **arguments: Any) -> None:
            began = time.perf_counter()
            forward(decoder, **arguments)
            self.calls.append([began, time.perf_counter() - began])

        def timed_linear(*arguments: Any) -> None:
            began = time.perf_counter()
            linear(*arguments)
            if self.calls:
                self.calls[-1][1] += time.perf_counter() - began

        _native.Decoder.forward, _native.linear = timed, timed_linear

    def measure(self, run: Callable[[], object], steps: int) -> tuple[float, float]:
        """Return the mean seconds of the last steps, and of their parts outside the decoder."""
        self.calls.clear()
        run()
        calls = self.calls[-steps - 1 :]
        step = (calls[-1][0] - calls[0][0]) / steps
        return step, step - sum(seconds for _, seconds in calls[:-1]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--recipe", action="append", help="repeat it; by default f16 and q4")
    parser.add_argument("--tokens", type=int, default=128, help="of the prompt")
    parser.add_argument("--steps", type=int, default=128, help="enough that packing counts")
    parser.add_argument("--repeats", type=int, default=3)
    arguments, clock, rows = parser.parse_args(), NativeClock(), []
    note(describe_machine())
    model, tokenizer = kvfold.load_model(arguments.model), transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids, new = torch.arange(100, 100 + arguments.tokens)[None], arguments.steps + 2
    for recipe in arguments.recipe or ("f16", "q4"):
        with kvfold.Engine(
            model, recipe, tokenizer=tokenizer, kv_memory="1GiB", draft=None, share_prefixes=False
        ) as engine:
            ways = {
                "`Engine`": lambda: engine.generate(ids.tolist(), max_tokens=new, temperature=0, ignore_eos=True),
                "`generate()`": lambda recipe=recipe: model.generate(
                    ids, cache=kvfold.Cache(model, recipe), max_new_tokens=new, do_sample=False, eos_token_id=None
                ),
            }
            for name, run in ways.items():
                repeats = [clock.measure(run, arguments.steps) for _ in range(arguments.repeats)]
                medians = (statistics.median(times) for times in zip(*repeats, strict=True))
                rows.append([name, f"`{recipe}`", *(f"{1000 * seconds:.2f}" for seconds in medians)])
    print_table([f"After {arguments.tokens:,} tokens", "Recipe", "Step ms", "Outside native code, ms"], rows)


if __name__ == "__main__":
    main()
