"""Runs the command that `kvfold plan` gives, in the least memory in which it advises a 16-bit cache. Linux only."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import kvfold
from kvfold.cli.output import print_table
from kvfold.models.loading import load_tokenizer, open_source
from kvfold.utils.sizes import format_size
from kvfold.utils.text import sample_text

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_TEMPLATE_AND_REPLY_TOKENS = 100
# The process reads its own peak, since that of a child begins at its parent's size.
_PROGRAM = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("kvfold")
"""


def measure(model: str, context: int, scenario: str) -> list[str]:
    choices = kvfold.plan(model, context, scenario=scenario).recipes
    least = next(choice for choice in choices if choice.recipe == "f16").needed_memory
    advised = kvfold.plan(model, context, memory=least, scenario=scenario).recommendation
    tokenizer = load_tokenizer(open_source(model))
    document = tokenizer.decode(tokenizer.encode(sample_text()[: 8 * context])[: context - _TEMPLATE_AND_REPLY_TOKENS])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "document.txt").write_text(document)
        command = [sys.executable, "-c", _PROGRAM, *shlex.split(advised.command)[1:], "--max-new-tokens", "8"]
        status = subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL, text=True)
    peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
    return [Path(model).name, scenario, advised.recipe, format_size(least), format_size(peak)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="repeat it; by default two sizes of SmolLM2")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--scenario", default="prefill-heavy", choices=["long-context", "prefill-heavy"])
    arguments = parser.parse_args()
    rows = [measure(model, arguments.context, arguments.scenario) for model in arguments.model or MODELS]
    print_table([f"{arguments.context:,} tokens", "Scenario", "Recipe", "Planned", "Peak"], rows)


if __name__ == "__main__":
    main()
