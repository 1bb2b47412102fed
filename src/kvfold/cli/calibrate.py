"""`kvfold calibrate`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from kvfold.cli.options import DeviceOption, Dtype, DtypeOption, JsonOption, ModelArgument
from kvfold.cli.output import ProgressBar, check_writable, note, print_json
from kvfold.methods.recipe import Recipe
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_size, parse_count
from kvfold.utils.text import read_text

_LEAST_CONTEXT, _MOST_CONTEXT = 128, 1 << 20


def calibrate(
    model: ModelArgument,
    recipe: Annotated[list[str], typer.Option(help="A recipe that needs it (see kvfold methods); repeat it.")],
    output: Annotated[Path, typer.Option(metavar="PATH", help="The file to write, to be given as --calibration.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text like your own.  [default: Python's language reference]")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="The most passages.")] = 16,
    context: Annotated[str, typer.Option(metavar="N", help="The most tokens in each, from 128.")] = "2k",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For all that a fit draws at random.")] = 0,
    dtype: DtypeOption = Dtype.auto,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Fit what a recipe needs to know of a model."""
    recipes, corpus = list(map(Recipe.parse, recipe)), read_text(text) if text else None
    if not _LEAST_CONTEXT <= (length := parse_count(context, "--context")) <= _MOST_CONTEXT:
        raise InputError(f"--context must be from {_LEAST_CONTEXT} to {_MOST_CONTEXT:,}, not {context}.")
    check_writable(output, inputs=[text])
    note(f"Loading {model}")

    from kvfold.models.loading import load
    from kvfold.tools import calibrate

    (network, tokenizer), began = load(model, dtype.value, device), time.perf_counter()
    with ProgressBar("Calibrating") as progress:
        options = {"samples": samples, "context": length, "seed": seed}
        calibration = calibrate.calibrate(
            network, recipes, corpus, tokenizer=tokenizer, on_progress=progress, **options
        )
    calibration.save(output)
    tokens, size, seconds = calibration.tokens, output.stat().st_size, time.perf_counter() - began
    if as_json:
        print_json(
            {
                "model": model,
                "output": str(output),
                "parts": calibration.parts,
                "tokens": tokens,
                "bytes": size,
                "seconds": seconds,
            }
        )
    else:
        print(
            f"Wrote {output} ({format_size(size)}) for {', '.join(calibration.parts)}, "
            f"from {tokens:,} tokens in {seconds:.0f} s."
        )
