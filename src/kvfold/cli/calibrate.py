"""`kvfold calibrate`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

import kvfold
from kvfold.cli.model_options import ModelOptions, takes_model
from kvfold.cli.options import JsonOption
from kvfold.cli.output import ProgressBar, check_writable, print_json
from kvfold.methods.recipe import Recipe
from kvfold.models.weights.formats import SCHEMES
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_size, parse_count
from kvfold.utils.text import read_text

_LEAST_CONTEXT, _MOST_CONTEXT = 128, 1 << 20


@takes_model
def calibrate(
    model: ModelOptions,
    output: Annotated[Path, typer.Option(metavar="PATH", help="The file to write, for --calibration or --weights.")],
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe that needs it; repeat it. Without one, --weights are calibrated.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text like your own.  [default: Python's language reference]")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=100_000, help="The most passages.")] = 16,
    context: Annotated[
        str | None, typer.Option(metavar="N", help="The most tokens in each, from 128.  [default: 2k; 512 for weights]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For all that a fit draws at random.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Fit what a recipe needs to know of a model, or quantise its weights with less loss."""
    recipes, corpus = list(map(Recipe.parse, recipe or ())), read_text(text) if text else None
    if not recipes and model.weights_name not in SCHEMES:
        raise InputError("Give a --recipe that needs calibration (see kvfold methods), or --weights q4 or q8.")
    options: dict[str, Any] = {"samples": samples}
    if context is not None:
        options["context"] = parse_count(context, "--context")
        if not _LEAST_CONTEXT <= options["context"] <= _MOST_CONTEXT:
            raise InputError(f"--context must be from {_LEAST_CONTEXT} to {_MOST_CONTEXT:,}, not {context}.")
    check_writable(output, inputs=[*model.input_files, text])
    with ProgressBar("Calibrating") as progress:
        options["on_progress"] = progress
        if recipes:
            loader = model.open()
            network, began = loader.load(), time.perf_counter()
            calibration = kvfold.calibrate(network, recipes, corpus, tokenizer=loader.tokenizer, seed=seed, **options)
            calibration.save(output)
            parts, tokens, purpose = calibration.parts, calibration.tokens, ", ".join(calibration.parts)
        else:
            model.start()

            from kvfold.utils.archive import Archive

            began, options = time.perf_counter(), options | {"weights": model.weights_name, "revision": model.revision}
            about = Archive.of_path(kvfold.calibrate_weights(model.name, output, corpus, **options)).about
            parts, tokens, purpose = [], about["tokens"], "--weights"
    size, seconds = output.stat().st_size, time.perf_counter() - began
    if as_json:
        settings = {"model": model.name, "weights": model.weights_name, "output": str(output)}
        print_json({**settings, "parts": parts, "tokens": tokens, "bytes": size, "seconds": seconds})
    else:
        print(f"Wrote {output} ({format_size(size)}) for {purpose}, from {tokens:,} tokens in {seconds:.0f} s.")
